"""Every decoding pass gets a CUDA graph, according to vLLM's own config code."""

from dataclasses import replace

import pytest

from tango_fast.config.schema import EngineConfig
from tango_fast.engines.spec import PREFILL_TOKENS, vllm_options, with_compilation_defaults

pytestmark = pytest.mark.vllm


def widest_graphs(folder, max_sequences, options):
    """Return the most requests that a captured graph holds, for each number of tokens per request in a pass."""
    from vllm import EngineArgs
    from vllm.config import CompilationConfig, CUDAGraphMode
    from vllm.config.compilation import decode_cudagraph_capture_max_tokens, decode_cudagraph_capture_shapes

    sizes = {"max_num_seqs": max_sequences, "max_num_batched_tokens": PREFILL_TOKENS}
    arguments = EngineArgs(str(folder), speculative_config=options.get("speculative_config"), **sizes)
    # The CPU platform refuses speculation and turns graphs off, so both are added later. The defaults are an H100's.
    config = replace(arguments, speculative_config=None).create_engine_config()
    config.speculative_config = arguments.create_speculative_config(config.model_config, config.parallel_config)
    compilation = CompilationConfig(cudagraph_mode=CUDAGraphMode.FULL_AND_PIECEWISE, **options["compilation_config"])
    config.compilation_config = compilation
    config.model_config.enforce_eager = False
    config._set_cudagraph_sizes()
    shapes = decode_cudagraph_capture_shapes(
        compilation.decode_cudagraph_capture_request_sizes,
        config.get_decode_cudagraph_query_lens(config.uniform_decode_query_len),
        decode_cudagraph_capture_max_tokens(compilation),
    )
    return {tokens: requests for requests, tokens in sorted(shapes)}


ALWAYS_THREE = {"speculative_config": {"num_speculative_tokens": 3, "num_speculative_tokens_per_batch_size": None}}


@pytest.mark.parametrize(
    ("settings", "covered"),
    [
        (EngineConfig(max_sequences=1024), {1: 1024}),
        (EngineConfig(max_sequences=777), {1: 777}),
        (EngineConfig(max_sequences=1024, speculation=True), {16: 16, 8: 32, 4: 64, 2: 128, 1: 1024}),
        (EngineConfig(max_sequences=256, speculation=True, vllm=ALWAYS_THREE), {4: 256}),
    ],
)
def test_every_decoding_pass_has_a_graph_which_vllms_default_does_not_give(models, settings, covered):
    options = vllm_options(settings)
    with_graphs = with_compilation_defaults(options, settings.max_sequences)
    assert widest_graphs(models["qwen2"], settings.max_sequences, with_graphs) == covered
    assert widest_graphs(models["qwen2"], settings.max_sequences, options | {"compilation_config": {}}) != covered


@pytest.mark.parametrize(
    ("compilation", "widest"),
    [
        ({"max_decode_cudagraph_capture_requests": 64}, 64),
        ({"decode_cudagraph_capture_request_sizes": [8, 64]}, 64),
        ({"max_cudagraph_capture_size": 64}, 64),
        ({"cudagraph_capture_sizes": [8, 64]}, 64),
        ({"max_prefill_cudagraph_capture_tokens": 64}, 1024),
        (3, 1024),
    ],
)
def test_the_users_own_sizes_win(models, compilation, widest):
    options = with_compilation_defaults({"compilation_config": compilation}, 1024)
    assert widest_graphs(models["qwen2"], 1024, options) == {1: widest}


def test_sizes_given_outside_the_compilation_config_win_too():
    options = with_compilation_defaults({"max_cudagraph_capture_size": 64}, 1024)
    assert options["max_cudagraph_capture_size"] == 64
    assert "max_decode_cudagraph_capture_requests" not in options["compilation_config"]
