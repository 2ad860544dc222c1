"""Finding a model's config, tokenizer and weight files, in a folder or on the Hugging Face Hub."""

from __future__ import annotations

import contextlib
import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from core.utils.collector import collector_resumed
from core.utils.json_files import read_object

log = logging.getLogger(__name__)

COMMIT = re.compile("[0-9a-f]{40}")
FIRST_SHARD = re.compile(r"(?:model|pytorch_model)-00001-of-(\d{5})\.(?:safetensors|bin)")
ADAPTER_CONFIG = "adapter_config.json"
ESSENTIAL_FILES = [
    "config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json",
    "chat_template.jinja", "additional_chat_templates/*.jinja", ADAPTER_CONFIG,
    "modules.json", "sentence_*_config.json", "config_sentence_transformers.json",
]  # fmt: skip
"""The files that change a model's output, so a cached copy must include any that the model has."""
SMALL_FILES = [
    *ESSENTIAL_FILES, "quant*_config.json", "hf_quant_config.json",
    "*.index.json", "added_tokens.json", "special_tokens_map.json", "vocab.*", "merges.txt",
    "tekken.json", "chat_template.json", "*.model", "*.tiktoken",
    "preprocessor_config.json", "processor_config.json",
]  # fmt: skip
REMOTE_CODE_FILES = ["*.py", "*.json", "*.txt"]
IN_SUBFOLDERS = ["*/*/*", "*/*.json", "*/*.model", "*/*.py", "*/*.tiktoken", "*/*.txt"]
BAR_DELAY = 1.0
GGUF_HINT = "For a GGUF file on the Hub, add its quantisation to the name, as in NAME:Q4_K_M"

# In order of preference. Each may instead be split into shards, listed in NAME.index.json.
WEIGHT_FILES = ["model.safetensors", "pytorch_model.bin"]


@dataclass(frozen=True)
class ModelSource:
    """Where a model's files come from: a local path, or a repository and revision on the Hub."""

    name: str
    revision: str | None = None
    download_dir: str | None = None
    token: str | bool | None = None
    remote_code: bool = False

    def folder(self) -> Path:
        """A local folder that holds the configs and the tokenizer."""
        try:
            return self.fetch(SMALL_FILES + REMOTE_CODE_FILES * self.remote_code, IN_SUBFOLDERS)
        except ValueError:
            # Another engine may have filled the Hub cache with only the files that it reads.
            with contextlib.suppress(OSError, ValueError):
                cached = self._snapshot(ESSENTIAL_FILES, local_files_only=True)
                if any((cached / name).is_file() for name in ("config.json", ADAPTER_CONFIG)):
                    log.warning("Using the files of %s that were downloaded earlier", self.name)
                    return cached
            raise

    def file(self, folder: Path, name: str, along: Sequence[str] = ()) -> Path:
        """One more file of the commit in `folder`, which may not exist.

        If it has to be downloaded, the files `along` come with it.
        """
        if self.is_local or (folder / name).is_file():
            return folder / name
        names = [name, *along]
        if self.fetch(names, ignore=()) != folder:  # The branch has moved on, as for the weights.
            folder = replace(self, revision=self.commit_of(folder)).fetch(names, ignore=())
        return folder / name

    def listing(self) -> list[str]:
        """The repository's file names, or none on any failure, which `fetch` then reports."""
        import huggingface_hub

        try:
            return huggingface_hub.list_repo_files(
                self.name, revision=self.revision, token=self.token
            )
        except Exception as error:  # The Hub client's errors share no narrower base.
            log.info("The Hub did not list the files of %s: %s", self.name, type(error).__name__)
            return []

    def weight_files(self, folder: Path) -> list[Path]:
        """The weight files, in one format only, downloaded if need be."""
        for names in self._candidates(folder):
            # By name first: a mirror may list the files of a branch, but not of its commit.
            if _missing(folder, names) and self.fetch(names) != folder:
                # The branch has moved on since `folder` was fetched, so ask for that commit.
                revision = self.commit_of(folder) or self.revision
                folder = replace(self, revision=revision).fetch(names)
            if not (missing := _missing(folder, names)):
                return [folder / each for each in names]
            if len(missing) < len(names):
                raise ValueError(
                    f"The checkpoint in {folder} lists {missing[0]}, which is missing; "
                    "download it again"
                )
        offline = "" if self.is_local else ". Offline, only those downloaded earlier are found"
        raise ValueError(
            f"{self.name} has no weights: expected {' or '.join(WEIGHT_FILES)}, "
            f"or an index and the shards that it lists. {GGUF_HINT}{offline}"
        )

    def _candidates(self, folder: Path) -> Iterator[list[str]]:
        """Sets of weight files, best first. An index may be left over from an earlier save."""
        for name in WEIGHT_FILES:
            if (index := folder / f"{name}.index.json").is_file() and not (folder / name).is_file():
                yield _shards(index)
            yield [name]
        present = [path.name for path in folder.iterdir()]
        if len(firsts := list(filter(None, map(FIRST_SHARD.fullmatch, present)))) == 1:
            # Another engine has cached the shards without their index.
            first, numbers = firsts[0][0], range(1, int(firsts[0][1]) + 1)
            yield [first.replace("00001", f"{number:05}", 1) for number in numbers]
        names = {*present, *([] if self.is_local else self.listing())}
        if len(others := [n for n in names if n.endswith(".safetensors") and "/" not in n]) == 1:
            yield others

    @property
    def is_local(self) -> bool:
        return Path(self.name).expanduser().is_dir()

    def commit_of(self, path: Path) -> str | None:
        """The commit on the Hub that a fetched file or folder belongs to."""
        if Path(self.name).expanduser().exists():
            return None
        return next((p.name for p in (path, *path.parents) if p.parent.name == "snapshots"), None)

    def fetch(self, patterns: list[str], ignore: Sequence[str] = ("*/*",)) -> Path:
        """A local folder that holds at least the files which match."""
        path = Path(self.name).expanduser()
        if path.is_dir():
            return path.absolute()
        if path.is_file():
            raise ValueError(
                f"{self.name} is a file, and not GGUF; pass the folder that holds config.json"
            )
        if self.name.startswith((".", "/", "~")) or self.name.count("/") > 1:
            raise ValueError(f"The model folder {self.name} does not exist; check the path")

        try:
            return self._snapshot(patterns, ignore_patterns=list(ignore), tqdm_class=_delayed_bar())
        except Exception as error:  # The Hub client's errors share no narrower base.
            if commit := self._mirrored_commit(error):
                log.warning(
                    "The Hub lists a commit of %s that it cannot serve, as a stale mirror does. "
                    "Using %s, which it serves under that name; pass a revision to choose.",
                    self.name,
                    commit,
                )
                return replace(self, revision=commit).fetch(patterns, ignore)
            cause = " ".join(str(error).split())
            raise ValueError(f"{self._explain(error)}. The Hub client said: {cause}") from error

    def _snapshot(self, patterns: list[str], **options: Any) -> Path:
        from huggingface_hub import snapshot_download

        options |= self._options()
        with collector_resumed():  # A download may take hours.
            return Path(snapshot_download(self.name, allow_patterns=patterns, **options))

    def _options(self) -> dict[str, Any]:
        return {"revision": self.revision, "cache_dir": self.download_dir, "token": self.token}

    def _mirrored_commit(self, error: BaseException) -> str | None:
        """The commit that serves config.json, which transformers loads even if a listing fails."""
        if 404 not in _statuses(error) or COMMIT.fullmatch(self.revision or ""):
            return None
        import huggingface_hub

        try:
            config = huggingface_hub.hf_hub_download(self.name, "config.json", **self._options())
        except Exception:  # Then the first error stands, and is reported.
            return None
        return self.commit_of(Path(config))

    def _explain(self, error: BaseException) -> str:
        # Exception classes are matched by name, since they have moved between client versions.
        kinds = {kind.__name__ for e in (error, error.__cause__) for kind in type(e).__mro__}
        if "GatedRepoError" in kinds:
            return (
                f"{self.name!r} is a gated model. Ask for access on its page of the Hugging Face "
                "Hub, then pass that account's token as hf_token, or set HF_TOKEN"
            )
        if "RevisionNotFoundError" in kinds:
            return f"{self.name!r} has no revision {self.revision!r}; pass a branch, tag or commit"
        if "RepositoryNotFoundError" in kinds:
            return (
                f"{self.name!r} is neither a folder nor a model on the Hugging Face Hub. "
                "Check the name, and for a private model pass hf_token"
            )
        if _statuses(error) & {401, 403}:
            return (
                f"The Hugging Face Hub refused access to {self.name!r}. Check that hf_token, or "
                "HF_TOKEN, is valid and may read this model"
            )
        if "LocalEntryNotFoundError" in kinds:
            return (
                f"{self.name!r} is not a folder, has not been downloaded, and the Hugging Face Hub "
                "is out of reach. Check the name, the revision, the connection and HF_HUB_OFFLINE"
            )
        return (
            f"{self.name!r} is not a folder, and could not be fetched from the Hugging Face Hub. "
            "Check the name, the revision and the connection"
        )


def _missing(folder: Path, names: list[str]) -> list[str]:
    return [name for name in names if not (folder / name).is_file()]


def _statuses(error: BaseException) -> set[int | None]:
    responses = [getattr(cause, "response", None) for cause in (error, error.__cause__)]
    return {getattr(response, "status_code", None) for response in responses}


def _delayed_bar() -> Any:
    """The Hub client's progress bar, kept hidden when every file turns out to be here already."""
    from huggingface_hub.utils.tqdm import tqdm

    class DelayedBar(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            options["delay"] = BAR_DELAY
            super().__init__(*arguments, **options)  # type: ignore[no-untyped-call]

    return DelayedBar


def _is_file_name(name: Any) -> bool:
    is_text = isinstance(name, str) and name.isprintable()
    return is_text and 0 < len(name.encode()) < 256 and Path(name).name == name


def _shards(index: Path) -> list[str]:
    weight_map = read_object(index).get("weight_map")
    names = list(weight_map.values()) if isinstance(weight_map, dict) else []
    if not names or not all(map(_is_file_name, names)):
        raise ValueError(f"The weight_map of {index} must name files beside it; download it again")
    return sorted(set(names))
