"""The names that chapters and the explorer give to the models in the bundled MoE table."""

# By hidden_size, inter_size, topk and num_experts.
MOE_MODELS: dict[tuple[int, ...], str] = {
    (2048, 768, 8, 128): "Qwen3-30B",
    (4096, 1536, 8, 128): "Qwen3-235B",
    (4096, 14336, 2, 8): "Mixtral-8x7B",
    (6144, 2560, 8, 160): "Qwen3-480B",
    (6144, 16384, 2, 8): "Mixtral-8x22B",
    (7168, 2048, 8, 256): "DeepSeek-V3",
    (7168, 2048, 8, 384): "Kimi-K2",
}
