"""Pushes a run's policy to the Hugging Face Hub. Only its export is sent, and none of the run."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

from huggingface_hub import CommitInfo, HfApi, get_token

from ramet.deploy.export import MODEL_FILES, export_policy
from ramet.errors import UsageError, first_line
from ramet.models.loading import base_of, locate
from ramet.runs.policies import SavedPolicy

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Repository:
    """A model's repository on the Hub."""

    id: str
    api: HfApi = field(repr=False)

    def push(
        self,
        saved: SavedPolicy,
        *,
        merge: bool = False,
        dtype: str = "fp32",
        message: str | None = None,
        revision: str | None = None,
    ) -> CommitInfo:
        """Replaces any model there. An adapter is merged if nobody else could load its base."""
        merge |= Path(base_of(locate(saved.config().model))).is_dir()
        with tempfile.TemporaryDirectory() as scratch:
            export_policy(saved, Path(scratch), merge=merge, dtype=dtype, name=self.id)
            with _asking_hub(self.id, f"The model is still in {saved.run.path}."):
                commit = self.api.upload_folder(
                    repo_id=self.id,
                    folder_path=scratch,
                    commit_message=message or "Upload a model that was trained with ramet",
                    revision=revision,
                    ignore_patterns=".*",
                    delete_patterns=self._model_files(revision),
                )
        log.info("The model is at %s/%s.", self.api.endpoint, self.id)
        return commit

    def _model_files(self, revision: str | None) -> list[str]:
        """Those outside any folder. The Hub's own patterns would match inside folders too."""
        names = self.api.list_repo_files(self.id, revision=revision)
        return [
            name
            for name in names
            if "/" not in name and any(fnmatchcase(name, pattern) for pattern in MODEL_FILES)
        ]


def open_repository(name: str, *, private: bool, token: str | None = None) -> Repository:
    """Creates it if need be. One that is public already is refused if it should be private."""
    if not (token or get_token()):
        raise UsageError("Pushing to the Hub needs a token. Run `hf auth login`, or set HF_TOKEN.")
    api = HfApi(token=token)
    with _asking_hub(name, "Check the name, and that your token may write to it."):
        repo_id = api.create_repo(name, private=private, exist_ok=True).repo_id
        is_public = not api.model_info(repo_id).private
    if private and is_public:
        raise UsageError(
            f"{repo_id} exists and is public. Choose another name or, to publish the model, add "
            "--public. In a script for TRL, that is hub_private_repo=False."
        )
    return Repository(repo_id, api)


@contextmanager
def _asking_hub(name: str, advice: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The Hub's client, its HTTP library and Xet each have their own.
        raise UsageError(
            f"Nothing could be pushed to {name} ({first_line(error)}). {advice}"
        ) from error
