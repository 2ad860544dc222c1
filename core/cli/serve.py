"""`core serve MODEL`"""

from __future__ import annotations

import argparse
import logging
import os

from core import vllm_options
from core.cli import flags
from core.cli.messages import FlagFormatter
from core.engine_args import add_unlisted
from core.entrypoints.http.server import serve
from core.entrypoints.serving.options import ServerOptions
from core.errors import BackendError
from core.utils.logs import LineFormatter, capture_libraries

log = logging.getLogger(__name__)

OWN = ServerOptions.model_fields.keys()
UNLISTED = vllm_options.SERVER_IDLE.union(*vllm_options.SERVER_LACKING.values()) - OWN


def configure(parser: argparse.ArgumentParser) -> None:
    flags.add_model_flags(parser, also_as_flag=True, own=OWN)
    help = "more flags, in YAML; the command line wins, and then the later file"
    parser.add_argument("--config", action="append", metavar="FILE", help=help)
    flags.add_api_flags(parser.add_argument_group("the server"), ServerOptions)
    add_unlisted(parser, UNLISTED, vllm_options.SERVER_LACKING)


def run(arguments: argparse.Namespace) -> int:
    as_json = arguments.log_format == "json"
    _format_logs(as_json)
    try:
        _read_environment(arguments)
        options = flags.read_fields(ServerOptions, arguments)
        unlisted = {name: getattr(arguments, name) for name in UNLISTED}
        idle = vllm_options.sift(unlisted, vllm_options.SERVER_IDLE, vllm_options.SERVER_LACKING)
        serve(flags.engine_config(arguments, OWN, idle), options)
    except (ValueError, OSError, BackendError) as error:
        if not as_json:
            raise
        log.error("%s", error, exc_info=arguments.verbose)
        return 1
    return 0


def _format_logs(as_json: bool) -> None:
    for handler in logging.root.handlers:
        if isinstance(handler.formatter, FlagFormatter):
            handler.setFormatter(LineFormatter(as_json, handler.formatter))
            capture_libraries()
            if as_json:  # A progress bar is no JSON. The engine's processes inherit these.
                os.environ.update(TQDM_DISABLE="1", HF_HUB_DISABLE_PROGRESS_BARS="1")


def _read_environment(arguments: argparse.Namespace) -> None:
    if arguments.api_key == []:
        raise ValueError("--api-key is an empty list; give a key, or leave it out")
    # A deployment that sets vLLM's variable must not start without a key.
    variable = next((name for name in ("CORE_API_KEY", "VLLM_API_KEY") if name in os.environ), None)
    if variable and not arguments.api_key:
        arguments.api_key = [os.environ[variable].strip()]
        if not arguments.api_key[0]:
            raise ValueError(f"{variable} is empty; give it a key, or unset it to serve with none")
    updates = os.environ.get("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "").strip().lower()
    if updates in ("1", "true") and arguments.allow_runtime_lora_updating is None:
        arguments.allow_runtime_lora_updating = True
    if os.environ.get("VLLM_SERVER_DEV_MODE") == "1" and arguments.enable_admin_endpoints is None:
        arguments.enable_admin_endpoints = bool(arguments.api_key)
        if not arguments.api_key:
            log.warning("VLLM_SERVER_DEV_MODE adds no route, since the server has no key")
