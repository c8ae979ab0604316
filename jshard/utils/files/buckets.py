"""Paths in S3 and Google Cloud Storage, through fsspec."""

import contextlib
import functools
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
# s3fs waits longer after each, up to 15 s, so these outlast an outage of over two minutes.
_ATTEMPTS = 18
_CLIENTS = ("botocore", "aiobotocore", "aiohttp", "s3fs", "gcsfs", "google")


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
    _require_bucket(scheme, rest.partition("/")[0], endpoint)
    return _opened(scheme, rest, endpoint, _ATTEMPTS)


def _opened(scheme: str, rest: str, endpoint: str | None, attempts: int) -> Any:
    """Other processes write there too, so no listing is kept."""
    if scheme != "s3":
        return UPath(f"{scheme}://{rest}", use_listings_cache=False)
    # botocore's own retries share a small budget, which an outage uses up at once. The name keeps
    # fsspec from giving one file system for both numbers of attempts.
    own = {"retries": {"total_max_attempts": 1}, "user_agent_extra": f"jshard/{attempts}"}
    path: Any = UPath(
        f"s3://{rest}", use_listings_cache=False, endpoint_url=endpoint, config_kwargs=own
    )
    path.fs.retries = attempts
    importlib.import_module("s3fs").set_custom_error_handler(_may_pass)
    return path


def _may_pass(error: Exception) -> bool:
    status = getattr(error, "response", None) or {}
    is_down = isinstance(error, importlib.import_module("botocore.exceptions").ConnectionError)
    return is_down or status.get("ResponseMetadata", {}).get("HTTPStatusCode", 0) >= 500


@functools.cache
def _require_bucket(scheme: str, bucket: str, endpoint: str | None) -> None:
    """fsspec's `exists` would answer False to every failure."""
    root = _opened(scheme, f"{bucket}/", endpoint, attempts=3)
    try:
        with as_os_errors():
            root.fs.ls(bucket)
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
    if path.protocol != "s3":
        return {"driver": "gcs", "bucket": bucket, "path": f"{key}/"}
    found: dict[str, Any] = {"driver": "s3", "bucket": bucket, "path": f"{key}/"}
    if os.environ.get("AWS_ACCESS_KEY_ID"):  # Otherwise it logs each file that it looks in.
        found["aws_credentials"] = {"type": "environment"}
    if endpoint := path.storage_options.get("endpoint_url"):
        found |= {"endpoint": endpoint, "aws_region": path.fs.s3.meta.region_name or "us-east-1"}
    return found
