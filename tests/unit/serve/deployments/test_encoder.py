import asyncio
import subprocess
import sys
from unittest import mock

from crossray.index.query import Query, QueryTerm, SearchOptions
from crossray.inference.encoder import Encoder
from helpers.fake_serve import create_encoder_replica

# Embeds 10 MB of text with at most 300 MiB of additional memory and 20 seconds of additional CPU time.
EMBED_WITH_RESOURCE_LIMITS = """
import resource, sys, time, psutil, crossray
model = crossray.load(sys.argv[1], "cpu")
expected = model.encode_texts("red " * 99)
resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + 300 * 2**20, -1))
resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + 20, -1))
assert (model.encode_texts("red " * 2_500_000) == expected).all()
"""


def test_truncation_is_checked_only_for_embeddings_and_only_once(release):
    replica, long_text = create_encoder_replica(release, "text"), "red " * 99
    with mock.patch.object(Encoder, "is_truncated", autospec=True, side_effect=Encoder.is_truncated) as is_truncated:
        [hits] = asyncio.run(replica.search_queries([Query([QueryTerm("text", long_text)], SearchOptions())])).results
        assert (len(hits), is_truncated.call_count) == (10, 0)
        for _ in range(2):
            response = asyncio.run(replica.embed_inputs([long_text]))
            assert response.results[0].is_truncated
            assert (response.cache_lookups["hit"], is_truncated.call_count) == (1, 1)


def test_ten_megabyte_text_is_embedded_within_resource_limits(base_model):
    subprocess.run([sys.executable, "-c", EMBED_WITH_RESOURCE_LIMITS, base_model], check=True)
