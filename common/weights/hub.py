"""Downloads a model from the Hugging Face Hub, and reports the cause of a failed download."""

import huggingface_hub as hub
from etils import epath
from huggingface_hub import constants

from common.errors import UserError
from common.system.files import read_json
from common.system.logging import logger
from common.weights.tensors import INDEX_FILE, TENSOR_FILE, list_shards

_LOGIN_HINT = "log in with `hf auth login`, or set HF_TOKEN"
_MAX_TIMEOUT_SECONDS = 86_400


def download_model(repo_id: str) -> epath.Path:
    """Returns the cache directory with the configs and tensors of the repository `repo_id`, such as "owner/model"."""
    # httpcore2 2.19 raises OverflowError for a timeout past 24 days, and the variable overrides `etag_timeout=`.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_SECONDS)
    if not any(isinstance(hub.try_to_load_from_cache(repo_id, name), str) for name in (TENSOR_FILE, INDEX_FILE)):
        logger.info(f"Downloading {repo_id} from Hugging Face. This happens once.")
    config_path = _download_file(repo_id, "config.json")
    if config_path is None:
        raise UserError(f"The Hugging Face repository {repo_id} has no config.json, so it holds no supported model.")
    if not _download_file(repo_id, TENSOR_FILE):
        _download_shards(repo_id)
    if read_json(config_path).get("model_type"):  # Only transformers stores the preprocessing separately.
        _download_file(repo_id, "preprocessor_config.json")
    return config_path.parent


def _download_shards(repo_id: str) -> None:
    index_path = _download_file(repo_id, INDEX_FILE)
    if index_path is None:
        raise UserError(
            f"The Hugging Face repository {repo_id} has no {TENSOR_FILE} and no {INDEX_FILE}. If it has "
            "pytorch_model.bin, load it in transformers, call save_pretrained, and pass that directory."
        )
    for shard_name in list_shards(index_path):
        if not _download_file(repo_id, shard_name):
            raise UserError(f"The Hugging Face repository {repo_id} lacks {shard_name}, which {INDEX_FILE} lists.")


def _download_file(repo_id: str, file_name: str) -> epath.Path | None:
    """Returns the path of the cached file, or None if the repository is known not to have it."""
    try:
        return epath.Path(hub.hf_hub_download(repo_id, file_name))
    except hub.errors.GatedRepoError:
        reason = f"the repository is gated. Accept its terms on its Hugging Face page, then {_LOGIN_HINT}."
    except hub.errors.RepositoryNotFoundError:
        reason = f"the repository does not exist or is private. Check the name; if it is private, {_LOGIN_HINT}."
    except Exception as error:  # The HTTP client, Xet and the file system have no common exception type.
        cause = (error.__cause__ or error) if isinstance(error, hub.errors.LocalEntryNotFoundError) else error
        is_absent = isinstance(cause, hub.errors.HfHubHTTPError) and cause.response.status_code == 404
        # Offline, the cache records which files were absent. No other failure may be treated as an absent file.
        if is_absent or (cause is not error and hub.try_to_load_from_cache(repo_id, file_name) is not None):
            return None
        reason = f"{type(cause).__name__}: {' '.join(str(cause).split())}\nRun the same command again to retry."
    raise UserError(
        f"{repo_id} is not a local directory, and downloading its {file_name} from the Hub failed: {reason}"
    )
