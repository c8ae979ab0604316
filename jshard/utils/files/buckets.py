"""Paths in S3 and Google Cloud Storage, through fsspec."""

import contextlib
import importlib.util
import os
import re
from collections.abc import Iterator
from typing import Any

from upath import UPath

from jshard.utils.errors import ShardingError

_PACKAGES = {"s3": "s3fs", "gs": "gcsfs"}
# `Path` drops one of a URL's slashes.
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+):/+(.*)", re.DOTALL)
_USUAL_SERVER = re.compile(r"https://(s3(\.[\w-]+)?\.amazonaws|storage\.googleapis)\.com")
# s3fs waits longer after each, up to 15 s, so these outlast an outage of over two minutes.
_ATTEMPTS = 18
_CLIENTS = ("botocore", "aiobotocore", "aiohttp", "s3fs", "gcsfs", "google")
_REACHED: set[tuple[str, str, str | None]] = set()


def is_url(path: object) -> bool:
    return bool(_URL.match(str(path)))


def bucket_path(url: object) -> Any:
    """No message repeats the URL until it is known to hold no credential."""
    scheme, rest = _URL.findall(str(url))[0]
    if (scheme := scheme.lower()) not in _PACKAGES:
        raise ShardingError(f"jshard takes local paths, s3:// and gs://, but not {scheme}://.")
    if re.match(r"[^/]*[:@]", rest) or re.search(r"\?\w[\w-]*=", rest):
        raise ShardingError(
            f"A URL of {scheme}:// has credentials or options in it. Give just the bucket and the "
            "path, and put the rest in the environment."
        )
    if not importlib.util.find_spec(_PACKAGES[scheme]):
        raise ShardingError(f"{scheme}:// needs an extra: pip install 'jshard[{scheme}]'.")
    endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    bucket, _, key = rest.partition("/")
    if (scheme, bucket, endpoint) not in _REACHED:
        _require_bucket(scheme, bucket, key, endpoint)
        _REACHED.add((scheme, bucket, endpoint))
    return _opened(scheme, rest, endpoint, _ATTEMPTS)


def _opened(scheme: str, rest: str, endpoint: str | None, attempts: int) -> Any:
    """Other processes write there too, so no listing is kept."""
    if scheme != "s3":
        return UPath(f"{scheme}://{rest}", use_listings_cache=False)
    # botocore's own retries share a small budget, which an outage uses up at once. The name keeps
    # fsspec from giving one file system for both numbers of attempts.
    own = {"retries": {"total_max_attempts": 1}, "user_agent_extra": f"jshard/{attempts}"}
    given: Any = {"endpoint_url": endpoint} if endpoint else {}  # None would hide fsspec's setting.
    path: Any = UPath(f"s3://{rest}", use_listings_cache=False, config_kwargs=own, **given)
    path.fs.retries = attempts
    importlib.import_module("s3fs").set_custom_error_handler(_may_pass)
    return path


def _may_pass(error: Exception) -> bool:
    status = getattr(error, "response", None) or {}
    is_down = isinstance(error, importlib.import_module("botocore.exceptions").ConnectionError)
    return is_down or status.get("ResponseMetadata", {}).get("HTTPStatusCode", 0) >= 500


def _require_bucket(scheme: str, bucket: str, key: str, endpoint: str | None) -> None:
    """fsspec's `exists` would answer False to every failure, and its `ls` reads every name."""
    prefix = re.split(r"[*?[]", key)[0]  # Credentials may be good for only a part of the bucket.
    try:
        with as_os_errors():
            fs = _opened(scheme, f"{bucket}/", endpoint, attempts=3).fs
            if scheme == "s3":
                fs.call_s3("list_objects_v2", Bucket=bucket, Prefix=prefix, MaxKeys=1)
            else:
                fs.call("GET", "b/{}/o", bucket, prefix=prefix, maxResults=1)
    except OSError as error:
        cause = "it does not exist" if isinstance(error, FileNotFoundError) else _cause(error)
        raise ShardingError(
            f"Cannot open the bucket {scheme}://{bucket}: {cause}. Check its name, the "
            "credentials and the endpoint."
        ) from None


@contextlib.contextmanager
def as_os_errors() -> Iterator[None]:
    """fsspec lets its clients' own errors through."""
    try:
        yield
    except Exception as error:
        if isinstance(error, OSError) or not type(error).__module__.startswith(_CLIENTS):
            raise
        raise OSError(_cause(error)) from None


def _cause(error: BaseException) -> str:
    """A server's own words may quote the key that it refused, and an endpoint may hold one."""
    if isinstance(error, PermissionError):
        return "its server refused the credentials"
    return re.sub(r"//[^/\s]*@", "//", str(error)).rstrip(".")


def kvstore_of(path: Any) -> dict[str, Any]:
    """A folder, as TensorStore names one."""
    if not is_url(path):
        return {"driver": "file", "path": f"{path}/"}
    bucket, _, key = path.path.partition("/")
    # TensorStore must go where the client does, whichever file or variable told that.
    if path.protocol != "s3":
        if not _USUAL_SERVER.fullmatch(server := path.fs.base.removesuffix("/storage/v1/")):
            os.environ.setdefault("TENSORSTORE_GCS_HTTP_URL", server)
        return {"driver": "gcs", "bucket": bucket, "path": f"{key}/"}
    found: dict[str, Any] = {"driver": "s3", "bucket": bucket, "path": f"{key}/"}
    if os.environ.get("AWS_ACCESS_KEY_ID"):  # Otherwise it logs each file that it looks in.
        found["aws_credentials"] = {"type": "environment"}
    client = path.fs.connect().meta
    if not _USUAL_SERVER.fullmatch(client.endpoint_url):
        found |= {"endpoint": client.endpoint_url, "aws_region": client.region_name or "us-east-1"}
    return found
