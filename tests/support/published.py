"""The tensors that each family's published checkpoint has, for any config: name, type and shape."""

import math

import torch

BF16, F32, BYTES = torch.bfloat16, torch.float32, torch.uint8


class Listing(dict):
    def __init__(self, config):
        self.config = config = config.get("text_config", config)
        self.hidden, self.heads = config["hidden_size"], config["num_attention_heads"]
        self.layers = range(config["num_hidden_layers"])
        self.fp8_block = config.get("quantization_config", {}).get("weight_block_size")

    def vector(self, name, *shape, dtype=BF16):
        self[name] = dtype, shape

    def plain(self, name, *shape, bias=False):
        self.vector(f"{name}.weight", *shape)
        if bias:
            self.vector(f"{name}.bias", shape[0])

    def linear(self, name, rows, columns, bias=False):
        """In block FP8, if the config says so."""
        self.plain(name, rows, columns, bias=bias)
        if self.fp8_block:
            grid = math.ceil(rows / self.fp8_block[0]), math.ceil(columns / self.fp8_block[1])
            self[f"{name}.weight"] = torch.float8_e4m3fn, (rows, columns)
            if self.config["model_type"] == "deepseek_v4":
                self[f"{name}.scale"] = torch.float8_e8m0fnu, grid
            else:
                self[f"{name}.weight_scale_inv"] = F32, grid

    def mlp(self, name, inner, matrix=None, parts=("gate_proj", "up_proj", "down_proj"), width=None):
        width = width or self.hidden
        for part, shape in zip(parts, ((inner, width), (inner, width), (width, inner)), strict=True):
            (matrix or self.linear)(f"{name}.{part}", *shape)

    def decoder(self, model="model", head="lm_head"):
        """Yields each layer's number and name."""
        self.plain(f"{model}.embed_tokens", self.config["vocab_size"], self.hidden)
        self.plain(f"{model}.norm", self.hidden)
        if not self.config.get("tie_word_embeddings"):
            self.plain(head, self.config["vocab_size"], self.hidden)
        for index in self.layers:
            for norm in ("input_layernorm", "post_attention_layernorm"):
                self.plain(f"{model}.layers.{index}.{norm}", self.hidden)
            yield index, f"{model}.layers.{index}"

    def grouped_attention(self, layer, input_bias=False, output_bias=False):
        width = self.config.get("head_dim", self.hidden // self.heads)
        for part, heads in zip("qkv", (self.heads, *[self.config["num_key_value_heads"]] * 2), strict=True):
            self.linear(f"{layer}.self_attn.{part}_proj", heads * width, self.hidden, input_bias)
        self.linear(f"{layer}.self_attn.o_proj", self.hidden, self.heads * width, output_bias)

    def latent_attention(self, name):
        keys = ("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
        query_rank, rank, still, turning, values = map(self.config.get, keys)
        if query_rank:
            self.linear(f"{name}.q_a_proj", query_rank, self.hidden)
            self.plain(f"{name}.q_a_layernorm", query_rank)
        self.linear(
            f"{name}.q_{'b_' * bool(query_rank)}proj",
            self.heads * (still + turning),
            query_rank or self.hidden,
        )
        self.linear(f"{name}.kv_a_proj_with_mqa", rank + turning, self.hidden)
        self.plain(f"{name}.kv_a_layernorm", rank)
        self.linear(f"{name}.kv_b_proj", self.heads * (still + values), rank)
        self.linear(f"{name}.o_proj", self.hidden, self.heads * values)


def llama(it, config):
    has_bias = config.get("attention_bias", False)
    for _, layer in it.decoder():
        it.grouped_attention(layer, config["model_type"] == "qwen2" or has_bias, has_bias)
        it.mlp(f"{layer}.mlp", config["intermediate_size"])


def qwen3(it, config):
    for index, layer in it.decoder():
        it.grouped_attention(layer)
        for part in "qk":
            it.plain(f"{layer}.self_attn.{part}_norm", config["head_dim"])
        if "num_experts" not in config or index in config["mlp_only_layers"]:
            it.mlp(f"{layer}.mlp", config["intermediate_size"])
            continue
        it.plain(f"{layer}.mlp.gate", config["num_experts"], it.hidden)
        for expert in range(config["num_experts"]):
            it.mlp(f"{layer}.mlp.experts.{expert}", config["moe_intermediate_size"])


def granite(it, config):
    count, inner = config["num_local_experts"], config["intermediate_size"]
    for _, layer in it.decoder():
        it.grouped_attention(layer)
        it.plain(f"{layer}.block_sparse_moe.router.layer", count, it.hidden)
        it.plain(f"{layer}.block_sparse_moe.input_linear", count, 2 * inner, it.hidden)
        it.plain(f"{layer}.block_sparse_moe.output_linear", count, it.hidden, inner)


def gpt_oss(it, config):
    count, inner = config["num_local_experts"], config["intermediate_size"]
    for _, layer in it.decoder():
        it.grouped_attention(layer, input_bias=True, output_bias=True)
        it.vector(f"{layer}.self_attn.sinks", it.heads)
        it.plain(f"{layer}.mlp.router", count, it.hidden, bias=True)
        for part, rows, columns in (("gate_up", 2 * inner, it.hidden), ("down", it.hidden, inner)):
            name = f"{layer}.mlp.experts.{part}_proj"
            it.vector(f"{name}_blocks", count, rows, columns // 32, 16, dtype=BYTES)
            it.vector(f"{name}_scales", count, rows, columns // 32, dtype=BYTES)
            it.vector(f"{name}_bias", count, rows)


def deepseek_v3(it, config):
    count, inner = config["n_routed_experts"], config["moe_intermediate_size"]
    for index, layer in it.decoder():
        it.latent_attention(f"{layer}.self_attn")
        if index < config["first_k_dense_replace"]:
            it.mlp(f"{layer}.mlp", config["intermediate_size"])
            continue
        it.plain(f"{layer}.mlp.gate", count, it.hidden)
        it.vector(f"{layer}.mlp.gate.e_score_correction_bias", count, dtype=F32)
        it.mlp(f"{layer}.mlp.shared_experts", inner * config["n_shared_experts"])
        for expert in range(count):
            it.mlp(f"{layer}.mlp.experts.{expert}", inner)


def deepseek_v4(it, config):
    streams, width, rank = config["hc_mult"], config["head_dim"], config["q_lora_rank"]
    count, inner, groups = config["n_routed_experts"], config["moe_intermediate_size"], config["o_groups"]

    def connection(name, size, parts):
        for part, shape in (("fn", (size, streams * it.hidden)), ("base", (size,)), ("scale", (parts,))):
            it.vector(f"{name}_{part}", *shape, dtype=F32)

    def compressor(name, width, ratio):
        channels = width * (2 if ratio == 4 else 1)
        for part in ("wkv", "wgate"):
            it.plain(f"{name}.compressor.{part}", channels, it.hidden)
        it.vector(f"{name}.compressor.ape", ratio, channels, dtype=F32)
        it.plain(f"{name}.compressor.norm", width)

    def fp4(name, rows, columns):
        it.vector(f"{name}.weight", rows, columns // 2, dtype=torch.int8)
        it.vector(f"{name}.scale", rows, columns // 32, dtype=torch.float8_e8m0fnu)

    for name in ("embed", "head"):
        it.plain(name, config["vocab_size"], it.hidden)
    it.plain("norm", it.hidden)
    connection("hc_head", streams, 1)
    for index, ratio in zip(it.layers, config["compress_ratios"], strict=False):
        attention, ffn = f"layers.{index}.attn", f"layers.{index}.ffn"
        for half in ("attn", "ffn"):
            it.plain(f"layers.{index}.{half}_norm", it.hidden)
            connection(f"layers.{index}.hc_{half}", streams * (streams + 2), 3)
        it.linear(f"{attention}.wq_a", rank, it.hidden)
        it.plain(f"{attention}.q_norm", rank)
        it.linear(f"{attention}.wq_b", it.heads * width, rank)
        it.linear(f"{attention}.wkv", width, it.hidden)
        it.plain(f"{attention}.kv_norm", width)
        it.linear(f"{attention}.wo_a", groups * config["o_lora_rank"], it.heads * width // groups)
        it.linear(f"{attention}.wo_b", it.hidden, groups * config["o_lora_rank"])
        it.vector(f"{attention}.attn_sink", it.heads, dtype=F32)
        if ratio:
            compressor(attention, width, ratio)
        if ratio == 4:
            compressor(f"{attention}.indexer", config["index_head_dim"], ratio)
            it.linear(f"{attention}.indexer.wq_b", config["index_n_heads"] * config["index_head_dim"], rank)
            it.plain(f"{attention}.indexer.weights_proj", config["index_n_heads"], it.hidden)
        it.plain(f"{ffn}.gate", count, it.hidden)
        if index < config["num_hash_layers"]:
            it.vector(
                f"{ffn}.gate.tid2eid", config["vocab_size"], config["num_experts_per_tok"], dtype=torch.int64
            )
        else:
            it.vector(f"{ffn}.gate.bias", count, dtype=F32)
        it.mlp(f"{ffn}.shared_experts", inner, parts=("w1", "w3", "w2"))
        for expert in range(count):
            it.mlp(f"{ffn}.experts.{expert}", inner, fp4, ("w1", "w3", "w2"))


def kimi_k3(it, config):
    delta, narrow = config["linear_attn_config"], config["routed_expert_hidden_size"]
    width, wide = delta["head_dim"], delta["head_dim"] * delta["num_heads"]
    count, inner = config["num_experts"], config["moe_intermediate_size"]

    def mixer(name):
        it.plain(f"{name}_res_norm", it.hidden)
        it.plain(f"{name}_res_proj", 1, it.hidden)

    def mxfp4(name, rows, columns):
        it.vector(f"{name}.weight_packed", rows, columns // 2, dtype=BYTES)
        it.vector(f"{name}.weight_scale", rows, columns // 32, dtype=BYTES)

    mixer("language_model.model.output_attn")
    for index, layer in it.decoder("language_model.model", "language_model.lm_head"):
        attention, moe = f"{layer}.self_attn", f"{layer}.block_sparse_moe"
        mixer(f"{layer}.self_attention"), mixer(f"{layer}.mlp")
        if index + 1 in delta["kda_layers"]:
            for part, rows in (*((part, wide) for part in "qkvg"), ("b", delta["num_heads"]), ("f_a", width)):
                it.plain(f"{attention}.{part}_proj", rows, it.hidden)
            it.plain(f"{attention}.f_b_proj", wide, width)
            it.plain(f"{attention}.o_proj", it.hidden, wide)
            for part in "qkv":
                it.vector(
                    f"{attention}.{part}_conv1d.weight", wide, 1, delta["short_conv_kernel_size"], dtype=F32
                )
            for part, size in (("A_log", width), ("dt_bias", wide), ("o_norm.weight", width)):
                it.vector(f"{attention}.{part}", size, dtype=F32)
        else:
            it.latent_attention(attention)
            it.plain(f"{attention}.g_proj", it.heads * config["v_head_dim"], it.hidden)
        if index < config["first_k_dense_replace"]:
            it.mlp(f"{layer}.mlp", config["intermediate_size"])
            continue
        it.plain(f"{moe}.gate", count, it.hidden)
        it.vector(f"{moe}.gate.e_score_correction_bias", count, dtype=F32)
        it.plain(f"{moe}.routed_expert_down_proj", narrow, it.hidden)
        it.plain(f"{moe}.routed_expert_up_proj", it.hidden, narrow)
        it.plain(f"{moe}.routed_expert_norm", narrow)
        it.mlp(f"{moe}.shared_experts", inner * config["num_shared_experts"])
        for expert in range(count):
            it.mlp(f"{moe}.experts.{expert}", inner, mxfp4, ("w1", "w3", "w2"), narrow)


LISTERS = {
    "llama": llama, "qwen2": llama, "qwen3": qwen3, "qwen3_moe": qwen3, "granitemoe": granite,
    "gpt_oss": gpt_oss, "deepseek_v3": deepseek_v3, "deepseek_v4": deepseek_v4, "kimi_k3": kimi_k3,
}  # fmt: skip


def published_tensors(config, layers=None):
    listing = Listing(config)
    listing.layers = layers or listing.layers
    LISTERS[config["model_type"]](listing, listing.config)
    return dict(listing)
