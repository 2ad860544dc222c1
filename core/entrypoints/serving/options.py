"""The settings of the server. Each description is the help of the flag of the same name."""

from __future__ import annotations

import json
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator, model_validator

from core.entrypoints.parsers import REASONING_FORMATS, TOOL_FORMATS
from core.errors import suggestion
from core.loader.chat_template import ContentFormat
from core.lora_request import LoRARequest
from core.utils.validation import Arguments

Name = Annotated[str, Field(min_length=1)]
LOOPBACK = "127.0.0.1", "::1", "localhost"


class LoraModule(BaseModel):
    """One of --lora-modules, in vLLM's JSON form."""

    model_config = ConfigDict(extra="forbid")

    name: Name
    path: Name
    base_model_name: str | None = None
    is_3d_lora_weight: bool = False

    @classmethod
    def parse(cls, text: str) -> LoraModule:
        name, _, path = text.partition("=")
        try:
            if text.lstrip().startswith("{"):
                return cls.model_validate_json(text)
            return cls(name=name, path=path)
        except ValueError:
            raise ValueError(
                f'{text!r:.200} must be NAME=PATH, or JSON with "name", "path" and perhaps '
                '"base_model_name"'
            ) from None


class ServiceOptions(Arguments):
    """The options that `core serve` and `core run-batch` share."""

    label: ClassVar[str] = "flags"

    served_model_name: list[Name] = Field(default=[], description="the model's names in the API")
    lora_modules: list[str] = Field(
        default=[], description="adapters to serve, each as NAME=PATH; this needs --enable-lora"
    )
    enable_auto_tool_choice: bool = Field(
        default=False, description="not needed: tool calls are read whenever a request has tools"
    )
    tool_call_parser: str | None = Field(
        default=None,
        description="the name of a tool-call format, if not the one that is detected from the "
        "model",
    )
    reasoning_parser: str | None = Field(
        default=None,
        description="the name of a reasoning format, if not the one that is detected from the "
        "model; none leaves reasoning in the content",
    )
    default_chat_template_kwargs: dict[str, Any] = Field(
        default={}, description="variables for the chat template"
    )
    chat_template_content_format: ContentFormat = Field(
        default="auto",
        description="give the chat template content as a string or as OpenAI's parts; auto detects",
    )
    trust_request_chat_template: bool = Field(
        default=False, description="let a request bring its own chat template"
    )
    enable_prompt_tokens_details: bool = Field(
        default=False, description="report cached tokens in usage"
    )
    return_tokens_as_token_ids: bool = Field(
        default=False, description="name tokens in logprobs as token_id:N"
    )

    @field_validator("lora_modules", mode="before")
    @classmethod
    def _as_texts(cls, given: Any) -> Any:
        if not isinstance(given, list):
            return given
        return [json.dumps(each) if isinstance(each, dict) else each for each in given if each]

    @field_validator("lora_modules")
    @classmethod
    def _name_adapters_once(cls, given: list[str]) -> list[str]:
        if len({LoraModule.parse(each).name for each in given}) < len(given):
            raise ValueError("two adapters have the same name; give each its own")
        return given

    @property
    def adapters(self) -> list[LoRARequest]:
        modules = enumerate(map(LoraModule.parse, self.lora_modules), 1)
        return [LoRARequest(m.name, number, m.path, m.base_model_name) for number, m in modules]

    @field_validator("tool_call_parser", "reasoning_parser")
    @classmethod
    def _is_known(cls, name: str, info: ValidationInfo) -> str:
        known = TOOL_FORMATS if info.field_name == "tool_call_parser" else REASONING_FORMATS
        if name not in known:
            raise ValueError(f"choose from {', '.join(known)}{suggestion(name, known)}")
        return name


class ServerOptions(ServiceOptions):
    host: Name = Field(default="127.0.0.1", description="0.0.0.0 opens the server to the network")
    port: int = Field(default=8000, ge=0, le=65535, description="0 picks a free port")
    uds: Name | None = Field(default=None, description="listen on this Unix socket, not on a port")
    api_key: list[str] = Field(default=[], repr=False, description="keys that clients may use")
    max_num_queued_reqs: int = Field(
        default=4096, ge=1, description="answer 429 once this many sequences run or wait"
    )
    shutdown_timeout: float = Field(
        default=300, ge=0, description="seconds for requests to finish after SIGTERM"
    )
    enable_force_include_usage: bool = Field(
        default=False, description="end every stream with its usage, asked for or not"
    )
    enable_per_request_metrics: bool = Field(
        default=False, description="put each request's timings in its response"
    )
    enable_tokenizer_info_endpoint: bool = Field(default=False, description="add /tokenizer_info")
    enable_server_load_tracking: bool = Field(default=True, description="add /load")
    enable_admin_endpoints: bool = Field(
        default=False, description="add the routes that change the server; this needs a key"
    )
    allow_runtime_lora_updating: bool = Field(
        default=False,
        description="add the routes that load and unload adapters; off loopback this needs a key",
    )
    enable_request_id_headers: bool = Field(
        default=True, description="send X-Request-Id with every response"
    )
    root_path: str = Field(default="", description="the server's path prefix behind a proxy")
    allowed_hosts: list[Name] = Field(
        default=[], description="more Host headers to accept, as from a proxy on this machine"
    )
    allowed_origins: list[str] = Field(default=[], description="origins allowed by CORS")
    allowed_methods: list[str] = Field(default=["*"], description="methods allowed by CORS")
    allowed_headers: list[str] = Field(default=["*"], description="headers allowed by CORS")
    allow_credentials: bool = Field(default=False, description="allow credentials in CORS")
    ssl_certfile: str | None = Field(default=None, description="serve HTTPS with this certificate")
    ssl_keyfile: str | None = Field(default=None, description="the certificate's key")
    ssl_ca_certs: str | None = Field(default=None, description="CAs for client certificates")
    ssl_ciphers: str | None = Field(default=None, description="an OpenSSL cipher list")
    ssl_cert_reqs: int = Field(
        default=0, ge=0, le=2, description="a client's certificate: 0 ignored, 1 optional, 2 needed"
    )
    log_format: Literal["text", "json"] = Field(default="text", description="of every log line")
    uvicorn_log_level: Literal["critical", "error", "warning", "info", "debug", "trace"] = Field(
        default="info", description="how much the HTTP server logs; warning keeps only refusals"
    )
    disable_uvicorn_access_log: bool = Field(default=False, description="log no line for a request")
    disable_access_log_for_endpoints: list[str] = Field(
        default=[], description="log no line for these paths, such as /health,/metrics"
    )
    disable_log_stats: bool = Field(default=False, description="log no line of throughput")
    log_stats_interval: float = Field(
        default=10, gt=0, description="seconds between the lines of throughput"
    )
    otlp_traces_endpoint: Name | None = Field(
        default=None, description="send OpenTelemetry traces to this collector"
    )

    @field_validator("disable_access_log_for_endpoints")
    @classmethod
    def _as_paths(cls, given: list[str]) -> list[str]:
        paths = [path for each in given for path in each.replace(",", " ").split()]
        if not all(path.startswith("/") for path in paths):
            raise ValueError("each is a path, such as /health")
        return paths

    @model_validator(mode="after")
    def _guards_admin_endpoints(self) -> ServerOptions:
        if self.enable_admin_endpoints and not self.api_key:
            raise ValueError("--enable-admin-endpoints needs a key; set CORE_API_KEY or --api-key")
        return self

    @model_validator(mode="after")
    def _guards_adapter_routes(self) -> ServerOptions:
        is_guarded = self.api_key or self.uds or self.host in LOOPBACK
        if self.allow_runtime_lora_updating and not is_guarded:
            raise ValueError(
                "loading adapters at run time (--allow-runtime-lora-updating, or "
                "VLLM_ALLOW_RUNTIME_LORA_UPDATING) lets clients name files, so off loopback it "
                "needs a key; set CORE_API_KEY or --api-key"
            )
        return self

    @model_validator(mode="after")
    def _has_usable_keys(self) -> ServerOptions:
        if not all(key and key == key.strip() for key in self.api_key):
            raise ValueError("a key for --api-key is empty, or has blanks around it; correct it")
        return self

    @field_validator("root_path")
    @classmethod
    def _as_a_prefix(cls, path: str) -> str:
        return f"/{path.strip('/')}".rstrip("/")

    @model_validator(mode="after")
    def _has_a_certificate(self) -> ServerOptions:
        others = self.ssl_keyfile, self.ssl_ca_certs, self.ssl_cert_reqs, self.ssl_ciphers
        if any(others) and not self.ssl_certfile:
            raise ValueError("the other --ssl flags need --ssl-certfile")
        return self
