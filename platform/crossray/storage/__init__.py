"""One interface to local disks and S3: atomic writes, locks, file signatures, listings and a download cache.

Every function takes a `StoragePath` and calls the `StorageBackend` that `backend.get_backend` selects for it, so code
outside this package does not depend on where a file is stored. `crossray.storage.packs` is not exported here because
it imports numpy.
"""

from crossray.storage.atomic import (
    delete_directory,
    find_latest_complete,
    is_complete,
    read_manifest,
    stage_directory,
    write_atomically,
    write_directory,
    write_manifest,
)
from crossray.storage.download_cache import download_to_cache
from crossray.storage.files import (
    create_private_directory,
    create_probe,
    get_free_bytes,
    get_modification_time,
    link_or_copy,
    list_file_sizes,
    measure_freed_bytes,
    open_for_arrow,
    read_file_prefix,
    require_readable,
)
from crossray.storage.hashing import hash_bytes, hash_json
from crossray.storage.listing import (
    clear_listing_cache,
    find_common_directory,
    find_file_signature,
    find_ignoring_case,
    fold_name,
    join_name,
    list_names,
    match_pattern,
    walk_files,
)
from crossray.storage.locks import acquire_lock
from crossray.storage.paths import STAGING_SUFFIX, StoragePath, get_relative_name, is_remote, parse_path
from crossray.storage.s3.client import (
    AccessDeniedError,
    StorageError,
    disable_retries,
    is_transient_s3_error,
    map_concurrently,
)
from crossray.storage.s3.leases import verify_locks
from crossray.storage.shared_locks import (
    acquire_local_shared_lock,
    acquire_shared_lock,
    release_all_shared_locks,
    release_shared_lock,
    require_shared_lock,
    scope_shared_locks,
    try_exclusive_lock,
)
from crossray.storage.signatures import FileSignature, read_change_token, read_file_signature
from crossray.storage.watcher import FileWatcher, wait_for_watchers

__all__ = [
    "STAGING_SUFFIX",
    "AccessDeniedError",
    "FileSignature",
    "FileWatcher",
    "StorageError",
    "StoragePath",
    "acquire_local_shared_lock",
    "acquire_lock",
    "acquire_shared_lock",
    "clear_listing_cache",
    "create_private_directory",
    "create_probe",
    "delete_directory",
    "disable_retries",
    "download_to_cache",
    "find_common_directory",
    "find_file_signature",
    "find_ignoring_case",
    "find_latest_complete",
    "fold_name",
    "get_free_bytes",
    "get_modification_time",
    "get_relative_name",
    "hash_bytes",
    "hash_json",
    "is_complete",
    "is_remote",
    "is_transient_s3_error",
    "join_name",
    "link_or_copy",
    "list_file_sizes",
    "list_names",
    "map_concurrently",
    "match_pattern",
    "measure_freed_bytes",
    "open_for_arrow",
    "parse_path",
    "read_change_token",
    "read_file_prefix",
    "read_file_signature",
    "read_manifest",
    "release_all_shared_locks",
    "release_shared_lock",
    "require_readable",
    "require_shared_lock",
    "scope_shared_locks",
    "stage_directory",
    "try_exclusive_lock",
    "verify_locks",
    "wait_for_watchers",
    "walk_files",
    "write_atomically",
    "write_directory",
    "write_manifest",
]
