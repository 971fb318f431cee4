from pathlib import Path

from tests.samples.namespaces import run_tests_inside

EMULATOR = "http://127.0.0.1:9023"  # the namespace has no other listener


def test_buckets_and_full_disks(tmp_path):
    """The variables point each client at the emulator, and stop it from looking for credentials."""
    run_tests_inside(
        Path(__file__).with_name("buckets_and_disks.py"),
        tmp_path / "inside",
        STORAGE_EMULATOR_HOST=EMULATOR,
        TENSORSTORE_GCS_HTTP_URL=EMULATOR,
        GOOGLE_AUTH_TOKEN_FOR_TESTING="none",
        GOOGLE_APPLICATION_CREDENTIALS=str(tmp_path / "absent.json"),
        NO_GCE_CHECK="true",
        FSSPEC_GCS='{"token": "anon"}',
        GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false",
    )
