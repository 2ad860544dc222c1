"""`core run-batch MODEL -i REQUESTS -o RESULTS`"""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

from core.cli import flags
from core.entrypoints.openai.batch import BatchRunner, check_requests
from core.entrypoints.openai.batch_files import Results, check_input, numbered_lines
from core.entrypoints.serving.options import ServiceOptions
from core.entrypoints.serving.service import Service


def configure(parser: argparse.ArgumentParser) -> None:
    flags.add_model_flags(parser, also_as_flag=True, own=ServiceOptions.model_fields)
    for letter, name, help in [
        ("i", "input", "OpenAI's batch format: one JSON request per line"),
        ("o", "output", "one result per line; a run resumes from those already there"),
    ]:
        spellings = f"-{letter}", f"--{name}-file"
        parser.add_argument(*spellings, type=Path, required=True, metavar="FILE", help=help)
    parser.add_argument(
        "--keep-earlier-results",
        action="store_true",
        help="resume even from results of other or unknown weights, settings or requests",
    )
    flags.add_api_flags(parser.add_argument_group("the API"), ServiceOptions)


def run(arguments: argparse.Namespace) -> int:
    config = flags.engine_config(arguments, ServiceOptions.model_fields)
    options = flags.read_fields(ServiceOptions, arguments)
    source, target = arguments.input_file, arguments.output_file
    keep_all = arguments.keep_earlier_results
    if source.is_file() and target.exists() and source.samefile(target):
        raise ValueError(f"{target} is the input too; name another output file")
    with contextlib.ExitStack() as stack:
        requests = stack.enter_context(source.open("rb"))
        check_input(requests, source)
        results = stack.enter_context(contextlib.closing(Results(target)))
        if results.earlier:
            if not requests.seekable():  # The requests are read twice, which a pipe cannot be.
                copy: Any = stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(requests, copy)
                copy.seek(0)
                requests = copy
            name = (options.served_model_name or [config.model])[0]
            check_requests(results, numbered_lines(requests), name, keep_all)
            requests.seek(0)
        service = stack.enter_context(contextlib.closing(Service(config, options, verified=True)))
        print(service.startup_line(), file=sys.stderr)
        batch = BatchRunner(service, results, keep_all)
        asyncio.run(batch.run(numbered_lines(requests)))
    print(", ".join(f"{count} {kind}" for kind, count in batch.counts.items()), file=sys.stderr)
    return int(batch.counts["failed"] > 0)
