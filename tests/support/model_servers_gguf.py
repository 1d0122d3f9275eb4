"""Writes a tiny Llama of random weights, for llama.cpp. Run it as `model_servers_gguf.py FILE [HIDDEN]`."""

import sys

import gguf
import numpy

WIDTH, HIDDEN, LAYERS, HEADS = 256, int(sys.argv[2]) if sys.argv[2:] else 512, 4, 4
SPECIAL = {"<unk>": gguf.TokenType.UNKNOWN, "<s>": gguf.TokenType.CONTROL, "</s>": gguf.TokenType.CONTROL}
BYTES = {f"<0x{byte:02X}>": gguf.TokenType.BYTE for byte in range(256)}
WORDS = {f"▁word{number}": gguf.TokenType.NORMAL for number in range(253)}
TOKENS = SPECIAL | BYTES | WORDS


def main(path):
    writer, dice = gguf.GGUFWriter(path, "llama"), numpy.random.default_rng(0)

    def weights(*shape):
        return dice.normal(0, 0.05, shape).astype(numpy.float32)

    writer.add_context_length(65536)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(HIDDEN)
    writer.add_block_count(LAYERS)
    writer.add_head_count(HEADS)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(list(TOKENS))
    writer.add_token_types(list(TOKENS.values()))
    writer.add_token_scores([0.0] * len(TOKENS))
    output = weights(len(TOKENS), WIDTH) * 4
    output[: -len(WORDS)] = 0  # so that it writes whole words, and no broken UTF-8
    writer.add_tensor("token_embd.weight", weights(len(TOKENS), WIDTH))
    writer.add_tensor("output.weight", output)
    writer.add_tensor("output_norm.weight", numpy.ones(WIDTH, numpy.float32))
    shapes = dict.fromkeys(("attn_q", "attn_k", "attn_v", "attn_output"), (WIDTH, WIDTH))
    shapes |= {"ffn_gate": (HIDDEN, WIDTH), "ffn_up": (HIDDEN, WIDTH), "ffn_down": (WIDTH, HIDDEN)}
    for layer in range(LAYERS):
        for name in ("attn_norm", "ffn_norm"):
            writer.add_tensor(f"blk.{layer}.{name}.weight", numpy.ones(WIDTH, numpy.float32))
        for name, shape in shapes.items():
            writer.add_tensor(f"blk.{layer}.{name}.weight", weights(*shape))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main(sys.argv[1])
