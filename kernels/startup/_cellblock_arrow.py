"""Sending pyarrow's S3 requests through the proxy.

Its S3 client ignores HTTPS_PROXY, and a sandbox has no other way out. So once `pyarrow.fs` is imported, an S3
file system gets the proxy, and the endpoint in AWS's variables, unless the code gives its own.
"""

import os
import sys

# Every Python process imports this, and `typing` is slow to import.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def _with_defaults(options: "dict[str, Any]") -> "dict[str, Any]":
    from urllib.parse import urlsplit
    from urllib.request import getproxies, proxy_bypass

    endpoint = (
        options.get("endpoint_override")
        or os.environ.get("AWS_ENDPOINT_URL_S3")
        or os.environ.get("AWS_ENDPOINT_URL")
    )
    options = {**options, "endpoint_override": endpoint}
    url = endpoint or "s3.amazonaws.com"
    place = urlsplit(url if "://" in url else f"{options.get('scheme') or 'https'}://{url}")
    if options.get("proxy_options") is None and not proxy_bypass(place.netloc):
        options["proxy_options"] = getproxies().get(place.scheme)
    return options


def _patch(module: "Any") -> None:
    import ctypes
    import gc
    from urllib.parse import quote

    if (original := vars(module).get("S3FileSystem")) is None:
        return
    from_uri = module.FileSystem.from_uri

    class StandIn(type):
        """An unpickled file system has the original class, and must still pass for an S3FileSystem."""

        def __instancecheck__(cls, instance: object) -> bool:
            return type.__instancecheck__(original if cls is S3FileSystem else cls, instance)

    class S3FileSystem(original, metaclass=StandIn):  # type: ignore[misc,valid-type]
        __doc__ = original.__doc__

        def __init__(self, **options: "Any") -> None:
            super().__init__(**_with_defaults(options))

    def from_uri_through_proxy(uri: "Any") -> "Any":
        if not (isinstance(uri, str) and uri.startswith("s3://")):
            return from_uri(uri)
        # With no region, pyarrow would ask AWS for the bucket's, and not through the proxy.
        if "region=" not in uri.partition("?")[2]:
            region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION") or "us-east-1"
            uri += f"{'&' if '?' in uri else '?'}region={region}"
        # pyarrow takes no spaces or accents in a URI, and pandas would then ask for s3fs.
        direct, path = from_uri(quote(uri, safe="%/:?#@!$&'()*+,;="))
        options = direct.__reduce__()[1][0]
        # Older releases of pyarrow pickle in another form.
        if not isinstance(options, dict):
            return direct, path
        return S3FileSystem(**{**options, "proxy_options": None}), path

    S3FileSystem.__module__, S3FileSystem.__qualname__ = module.__name__, original.__name__
    module.S3FileSystem = S3FileSystem
    from_uri_through_proxy.__doc__ = from_uri.__doc__
    # pandas and pyarrow itself call this method of a compiled class, whose attributes cannot be assigned.
    gc.get_referents(vars(module.FileSystem))[0]["from_uri"] = staticmethod(from_uri_through_proxy)
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(module.FileSystem))


class _Finder:
    """Finds `pyarrow.fs` as Python would, and patches it once it has run."""

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name != "pyarrow.fs":
            return None
        from importlib.machinery import PathFinder

        spec: Any = PathFinder.find_spec(name, path)
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_patch(module: "Any") -> None:
                execute(module)
                _patch(module)

            spec.loader.exec_module = execute_and_patch
        return spec


if __name__ == "_cellblock_arrow":
    sys.meta_path.insert(0, _Finder())
