// Feed-forward shapes of real models: MODEL(name, hidden, intermediate, activation, experts, top_k).
// The Python benchmarks read this too.
MODEL("smollm2-135m", 576, 1536, FFN_SILU, 0, 0)
MODEL("qwen2.5-0.5b", 896, 4864, FFN_SILU, 0, 0)
MODEL("llama-3.2-1b", 2048, 8192, FFN_SILU, 0, 0)
MODEL("llama-2-7b", 4096, 11008, FFN_SILU, 0, 0)
MODEL("qwen2.5-7b", 3584, 18944, FFN_SILU, 0, 0)
MODEL("llama-3.1-8b", 4096, 14336, FFN_SILU, 0, 0)
MODEL("gemma-2-9b", 3584, 14336, FFN_GELU_TANH, 0, 0)
MODEL("llama-3.1-70b", 8192, 28672, FFN_SILU, 0, 0)
// A dense operation takes one expert of these.
MODEL("granite-3.0-1b-a400m", 1024, 512, FFN_SILU, 32, 8)
MODEL("olmoe-1b-7b", 2048, 1024, FFN_SILU, 64, 8)
MODEL("qwen3-30b-a3b", 2048, 768, FFN_SILU, 128, 8)
MODEL("gpt-oss-20b", 2880, 2880, FFN_SWIGLU_OAI, 32, 4)
MODEL("mixtral-8x7b", 4096, 14336, FFN_SILU, 8, 2)
MODEL("deepseek-v3", 7168, 2048, FFN_SILU, 256, 8)
