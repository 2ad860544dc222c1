"""Each of vLLM's modules, with the names that it has here and the modules that hold them."""

OWN = "vllm._helpers"
ABSENT = "vllm._absent"

RESULTS = """ClassificationOutput ClassificationRequestOutput CompletionOutput EmbeddingOutput
    EmbeddingRequestOutput PoolingOutput PoolingRequestOutput RequestOutput ScoringOutput
    ScoringRequestOutput"""
PROMPTS = {"core": "TextPrompt TokensPrompt", OWN: "PromptType"}

MODULES: dict[str, dict[str, str]] = {
    "vllm": {
        "core": f"""AsyncEngineArgs AsyncLLMEngine EngineArgs LLM LLMEngine PoolingParams
            SamplingParams TextPrompt TokensPrompt {RESULTS}""",
        OWN: "PromptType",
    },
    "vllm.config": {
        "core": "PoolerConfig",
        OWN: "AttentionConfig CompilationConfig StructuredOutputsConfig",
    },
    "vllm.config.pooler": {"core": "PoolerConfig"},
    "vllm.distributed": {
        OWN: "cleanup_dist_env_and_memory destroy_distributed_environment destroy_model_parallel"
    },
    "vllm.distributed.parallel_state": {
        OWN: "cleanup_dist_env_and_memory destroy_distributed_environment destroy_model_parallel"
    },
    "vllm.engine.arg_utils": {"core": "AsyncEngineArgs EngineArgs"},
    "vllm.engine.async_llm_engine": {"core": "AsyncLLMEngine"},
    "vllm.engine.llm_engine": {"core": "LLMEngine"},
    "vllm.entrypoints.generate.beam_search.utils": {"core": "BeamSearchOutput BeamSearchSequence"},
    "vllm.entrypoints.llm": {"core": "LLM"},
    "vllm.entrypoints.openai": {},
    "vllm.inputs": PROMPTS,
    "vllm.inputs.llm": PROMPTS,
    "vllm.logger": {OWN: "init_logger"},
    "vllm.logprobs": {"core": "Logprob"},
    "vllm.lora.request": {"core": "LoRARequest"},
    "vllm.multimodal.image": {"vllm._images": "convert_image_mode"},
    "vllm.multimodal.utils": {"vllm._images": "encode_image_url fetch_image"},
    "vllm.outputs": {"core": RESULTS},
    "vllm.pooling_params": {"core": "PoolingParams"},
    "vllm.renderers.hf": {OWN: "resolve_chat_template"},
    "vllm.sampling_params": {
        "core.sampling_params": """BeamSearchParams RequestOutputKind SamplingParams
            StructuredOutputsParams"""
    },
    "vllm.tokenizers": {"core": "get_tokenizer"},
    "vllm.transformers_utils.repo_utils": {OWN: "hf_api"},
    "vllm.transformers_utils.tokenizer": {"core": "get_tokenizer"},
    "vllm.utils": {OWN: "random_uuid"},
    "vllm.utils.argparse_utils": {"core": "FlexibleArgumentParser"},
    "vllm.utils.network_utils": {OWN: "get_open_port", ABSENT: "get_ip"},
    "vllm.utils.print_utils": {OWN: "print_embeddings"},
    "vllm.v1.engine.async_llm": {"core": "AsyncEngineArgs AsyncLLM"},
    "vllm.v1.engine.llm_engine": {"core": "LLMEngine"},
    "vllm.v1.metrics.reader": {"core.metrics": "Counter Gauge Histogram Metric Vector"},
    "vllm.version": {"vllm": "__version__ __version_tuple__"},
    # TRL imports these in every mode, though only its server mode uses them.
    "vllm.distributed.weight_transfer.base": {ABSENT: "ParamMeta WeightSource"},
    "vllm.distributed.weight_transfer.clients": {ABSENT: "HTTPVLLMWeightSyncClient"},
    "vllm.distributed.weight_transfer.nccl_common": {ABSENT: "trainer_init"},
    "vllm.distributed.weight_transfer.nccl_engine": {
        ABSENT: "NCCLTrainerInitInfo NCCLTrainerWeightTransferEngine"
    },
    "vllm.distributed.weight_transfer.packed_tensor": {ABSENT: "packed_nccl_broadcast_producer"},
}
