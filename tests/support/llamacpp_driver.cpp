// The four things the tests ask of llama.cpp. Arrays come on stdin and leave on stdout, as raw bytes.
//   logits MODEL CACHE_TYPE THREADS ADAPTER | quantize SOURCE TARGET FILE_TYPE THREADS | dequantize TYPE COUNT
//   | tokenize MODEL
#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

#include "llama.h"

static void require(bool condition, const char* message) {
    if (condition) return;
    fprintf(stderr, "%s\n", message);
    exit(1);
}

template <class T>
static std::vector<T> input() {
    std::vector<T> items;
    T chunk[4096];
    while (size_t count = fread(chunk, sizeof(T), 4096, stdin)) items.insert(items.end(), chunk, chunk + count);
    return items;
}

static void logits(const char* path, ggml_type cache, int threads, const char* adapter_path) {
    auto tokens = input<llama_token>();
    int count = tokens.size();
    llama_model* model = llama_model_load_from_file(path, llama_model_default_params());
    require(model, "cannot load the model");

    auto params = llama_context_default_params();
    params.n_ctx = params.n_batch = (count + 255) / 256 * 256;
    params.n_threads = params.n_threads_batch = threads;
    params.type_k = params.type_v = cache;
    if (cache == GGML_TYPE_F32) params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;  // it rounds to F16
    llama_context* context = llama_init_from_model(model, params);
    require(context, "cannot create a context");
    if (*adapter_path) {
        llama_adapter_lora* adapter = llama_adapter_lora_init(model, adapter_path);
        float scale = 1;
        require(adapter && llama_set_adapters_lora(context, &adapter, 1, &scale) == 0, "cannot use the adapter");
    }

    std::vector<int8_t> wanted(count, 1);
    llama_batch batch = {};
    batch.n_tokens = count;
    batch.token = tokens.data();
    batch.logits = wanted.data();
    require(llama_decode(context, batch) == 0, "cannot decode");
    int vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(model));
    for (int i = 0; i < count; i++) fwrite(llama_get_logits_ith(context, i), sizeof(float), vocabulary, stdout);
}

static void quantize(const char* source, const char* target, llama_ftype kind, int threads) {
    auto params = llama_model_quantize_default_params();
    params.ftype = kind;
    params.nthread = threads;
    require(llama_model_quantize(source, target, &params) == 0, "cannot quantise");
}

static void dequantize(ggml_type type, size_t count) {
    require(type < GGML_TYPE_COUNT, "unknown type");
    const ggml_type_traits* traits = ggml_get_type_traits(type);
    require(traits->to_float, "ggml cannot dequantise this type");
    auto raw = input<char>();
    require(count % traits->blck_size == 0 && raw.size() == ggml_row_size(type, count), "bytes and count disagree");
    std::vector<float> values(count);
    traits->to_float(raw.data(), values.data(), count);
    fwrite(values.data(), sizeof(float), count, stdout);
}

// Each text ends with the byte 0xFF, which UTF-8 never has, and its ids end with -1.
static void tokenize(const char* path) {
    auto params = llama_model_default_params();
    params.vocab_only = true;
    llama_model* model = llama_model_load_from_file(path, params);
    require(model, "cannot load the vocabulary");
    std::string text;
    for (char byte : input<char>()) {
        if (byte != '\xff') {
            text += byte;
            continue;
        }
        std::vector<llama_token> ids(text.size() + 1, -1);
        const llama_vocab* vocabulary = llama_model_get_vocab(model);
        int count = llama_tokenize(vocabulary, text.data(), text.size(), ids.data(), text.size(), false, true);
        require(count >= 0, "cannot tokenise");
        fwrite(ids.data(), sizeof(llama_token), count + 1, stdout);
        text.clear();
    }
}

int main(int argc, char** argv) {
    std::string command = argc > 1 ? argv[1] : "";
    llama_backend_init();
    if (command == "logits" && argc == 6)
        logits(argv[2], ggml_type(atoi(argv[3])), atoi(argv[4]), argv[5]);
    else if (command == "quantize" && argc == 6)
        quantize(argv[2], argv[3], llama_ftype(atoi(argv[4])), atoi(argv[5]));
    else if (command == "dequantize" && argc == 4)
        dequantize(ggml_type(atoi(argv[2])), atoll(argv[3]));
    else if (command == "tokenize" && argc == 3)
        tokenize(argv[2]);
    else
        require(false, "unknown command");
}
