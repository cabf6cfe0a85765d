// llama.cpp as the reference and the peer of examples/generate. Both answer in the same JSON.
// Usage: llama MODEL.gguf THREADS flash|plain COUNT TOKEN...
// Reads the tokens, then generates COUNT more, each its top choice.
#include <ggml-cpu.h>
#include <llama.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <utility>
#include <vector>

#include "../yardstick/native/timing.h"

int main(int argc, char **argv) {
    if (argc < 6) return 2;
    const int threads = atoi(argv[2]), count = atoi(argv[4]);
    std::vector<llama_token> prompt(argc - 5), tokens;
    std::transform(argv + 5, argv + argc, prompt.begin(), atoi);

    llama_log_set(
        [](ggml_log_level level, const char *text, void *) {
            if (level == GGML_LOG_LEVEL_ERROR) fputs(text, stderr);
        },
        nullptr);
    llama_backend_init();
    llama_model_params loading = llama_model_default_params();
    loading.n_gpu_layers = 0;
    llama_model *model = llama_model_load_from_file(argv[1], loading);
    if (!model) return 1;
    llama_context_params settings = llama_context_default_params();
    settings.n_ctx = prompt.size() + count;
    settings.n_threads = settings.n_threads_batch = threads;
    settings.flash_attn_type =
        strcmp(argv[3], "flash") ? LLAMA_FLASH_ATTN_TYPE_DISABLED : LLAMA_FLASH_ATTN_TYPE_ENABLED;
    llama_context *context = llama_init_from_model(model, settings);
    if (!context) return 1;
    ggml_threadpool_params pool = ggml_threadpool_params_default(threads);
    llama_attach_threadpool(context, ggml_threadpool_new(&pool), nullptr);

    const int words = llama_vocab_n_tokens(llama_model_get_vocab(model));
    auto read = [&](llama_token *first, size_t length) {
        if (llama_decode(context, llama_batch_get_one(first, length))) exit(1);
        return llama_get_logits_ith(context, -1);
    };
    // A first pass touches all the memory.
    read(prompt.data(), prompt.size());
    llama_memory_clear(llama_get_memory(context), false);

    double start = now(), decoding = 0;
    float *logits = read(prompt.data(), prompt.size());
    const double prefill = now() - start;
    std::vector<float> margins;
    for (int i = 0; i < count; i++) { // choosing is not timed, as in llama-bench
        float *top = std::max_element(logits, logits + words);
        tokens.push_back(top - logits);
        const float best = std::exchange(*top, -1e30f);
        margins.push_back(best - *std::max_element(logits, logits + words));
        start = now();
        logits = read(&tokens.back(), 1);
        decoding += now() - start;
    }

    printf("{\"prefill\": %f, \"decoding\": %f, \"choices\": [", prompt.size() / prefill, count / decoding);
    for (int i = 0; i < count; i++) printf("%s%d", i ? ", " : "", tokens[i]);
    printf("], \"margins\": [");
    for (int i = 0; i < count; i++) printf("%s%f", i ? ", " : "", margins[i]);
    puts("]}");
}
