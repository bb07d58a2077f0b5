"""Fetches a bundle's zip from a URL, or a model's files from Hugging Face."""

import re
from base64 import b64encode
from contextlib import suppress
from dataclasses import dataclass
from http.client import HTTPException, HTTPResponse
from pathlib import Path
from urllib.error import HTTPError
from urllib.parse import quote, unquote, urlsplit
from urllib.request import Request, urlopen

from tqdm.auto import tqdm

from tachyvox.errors import UserError
from tachyvox.quality.calibration import CALIBRATION_NAME
from tachyvox.system.redaction import without_secrets
from tachyvox.system.signals import raise_if_stop_requested

TIMEOUT_SECONDS = 60
CHUNK_BYTES = 2**20
REPOSITORY = r"[\w.-]+/[\w.-]+"
HUB_FORMS = (rf"hf://({REPOSITORY})(?:@(.+?))?/?", rf"https://(?:huggingface|hf)\.co/({REPOSITORY})(?:/tree/(.+?))?/?")

WEIGHTS = "models/model.pt"
CALIBRATION = f"models/{CALIBRATION_NAME}"
PLANS = ("models/plan.yaml", "plan.yaml")  # a bundle's, a run's
MAX_BYTES = 8 * 2**30


def download(url: str, path: Path) -> None:
    """Saves an http(s) URL to a file. No refusal shows the URL's secrets."""
    if re.search(r"\s|://[^/@\[]*:(?!\d*([/?#]|$))[^/@]*/", url):  # its secrets could not be told from the rest
        raise UserError("model: the URL is malformed. Write a space as %20, and a / in a password as %2F.")
    shown = without_secrets(url)
    if not url.lower().startswith(("http://", "https://")):
        raise UserError(f"model: {shown} is neither an http(s) URL nor of the form hf://OWNER/NAME[@REVISION].")
    try:
        with urlopen(_request(url), timeout=TIMEOUT_SECONDS) as response:
            _save(response, path, shown)
    except (OSError, HTTPException, ValueError) as error:
        raise UserError(f"model: cannot download {shown}: {_cause(error)}.") from None  # it may quote the whole URL


def _request(url: str) -> Request:
    parts = urlsplit(url)
    bare = parts._replace(netloc=parts.netloc.rpartition("@")[2], path=quote(parts.path, "/%:@+,;=&!$'()*"))
    request = Request(bare.geturl(), headers={"User-Agent": "tachyvox"})
    if parts.username:
        login = b64encode(unquote(f"{parts.username}:{parts.password or ''}").encode()).decode()
        request.add_unredirected_header("Authorization", f"Basic {login}")
    return request


def _save(response: HTTPResponse, path: Path, shown: str) -> None:
    promised = int(response.headers.get("Content-Length", 0))
    require_size(shown, promised, MAX_BYTES)
    bar = tqdm(desc="Downloading", total=promised, unit="B", unit_scale=True, leave=False, disable=None)
    with path.open("wb") as file, bar:
        while chunk := response.read1(CHUNK_BYTES):
            raise_if_stop_requested()
            require_size(shown, file.tell() + len(chunk), MAX_BYTES)
            bar.update(file.write(chunk))
        if file.tell() < promised:
            raise ConnectionError(f"the connection ended after {file.tell():,} of {promised:,} bytes")


def _cause(error: Exception) -> str:
    if isinstance(error, HTTPError):
        return f"the server answered {error.code}, {error.reason}"
    if isinstance(error, OSError):
        return str(getattr(error, "reason", error))
    return f"the URL or the server's answer is malformed ({type(error).__name__})"


@dataclass(frozen=True)
class Repository:
    """A model on Hugging Face. huggingface_hub keeps its files in a cache, and sends the user's token."""

    name: str
    revision: str | None

    @staticmethod
    def at(location: str) -> "Repository | None":
        """Returns the repository that an hf:// or Hugging Face address names; None for any other."""
        found = next(filter(None, (re.fullmatch(form, location.partition("?")[0]) for form in HUB_FORMS)), None)
        is_zip = location.startswith("https") and location.endswith(".zip")
        return Repository(found[1], found[2] and unquote(found[2])) if found and not is_zip else None

    def files(self) -> tuple[Path, Path]:
        """Returns the plan and the weights. The calibration, if there is one, is fetched to lie beside those."""
        plan = next(filter(None, map(self._fetch, PLANS)), None)
        weights = plan and self._fetch(WEIGHTS)
        if not (plan and weights):
            lacking = WEIGHTS if plan else PLANS[0]
            raise UserError(f"model: cannot find {lacking} in {self.name} on Hugging Face. Is it a packed bundle?")
        fetched = filter(None, (plan, self._fetch(CALIBRATION)))
        if any(weights.parents[1] not in file.parents for file in fetched):  # the cache has a folder for each commit
            raise UserError(f"model: {self.name} changed during the download. Repeat the command.")
        return plan, weights

    def _fetch(self, file: str) -> Path | None:
        from huggingface_hub import errors, hf_hub_download

        require_size(f"{file} of {self.name}", self._size(file), MAX_BYTES)
        try:
            return Path(hf_hub_download(self.name, file, revision=self.revision))
        except Exception as error:  # the hub's errors share no class with those of its HTTP library
            offline = isinstance(error, errors.LocalEntryNotFoundError)
            if isinstance(error, errors.EntryNotFoundError) and not offline:
                return None
            advice = "the network" if offline else "the name and the revision; if it is private, `hf auth login`"
            raise UserError(
                f"model: cannot download {self.name} from Hugging Face ({type(error).__name__}). Check {advice}."
            ) from error

    def _size(self, file: str) -> int:
        from huggingface_hub import get_hf_file_metadata, hf_hub_url

        with suppress(Exception):  # the download then says why, or finds the file in the cache
            return get_hf_file_metadata(hf_hub_url(self.name, file, revision=self.revision)).size or 0
        return 0


def require_size(name: str, size: int, limit: int) -> None:
    """Refuses a model's file that has more bytes than the limit."""
    if size > limit:
        raise UserError(f"model: {name} is larger than the limit of {limit / 2**20:,.0f} MB.")
