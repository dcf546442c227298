"""gcp-storage-emulator with one empty bucket, on the loopback port that is its argument.

Orbax's storage library also needs each download to name its generation, as Cloud Storage does. That is added here.
"""

import sys
import threading

from gcp_storage_emulator import server
from gcp_storage_emulator.handlers import objects

_download = objects.download


def download(request, response, storage):
    _download(request, response, storage)
    if response.status < 300:
        stored = storage.get_file_obj(request.params["bucket_name"], request.params["object_id"])
        response["x-goog-generation"] = stored["generation"]


if __name__ == "__main__":
    objects.download = download
    for _, handlers in server.HANDLERS:
        handlers.update({method: download for method, handler in handlers.items() if handler is _download})
    server.create_server("127.0.0.1", int(sys.argv[1]), in_memory=True, default_bucket="bucket").start()
    threading.Event().wait()
