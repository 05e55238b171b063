// Runs a GGUF model in llama.cpp and saves its stages, routes and logits as a kengine recording.

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <optional>
#include <set>
#include <vector>

#include "arg.h"
#include "build-info.h"
#include "common.h"
#include "llama.h"
#include "recording.h"

namespace {

using kengine::Json;
using Tokens = std::vector<llama_token>;
using StageNames = std::map<std::string, std::string>;

constexpr int kDefaultTokens = 32;
// llama.cpp would otherwise allocate a cache for the model's whole training context.
constexpr int kDefaultContext = 4096;

constexpr char kUsage[] = R"(
usage: kengine-llama-record -m MODEL.gguf (-p PROMPT | -f FILE | --follow RECORDING) --out FOLDER [llama.cpp's flags]

--out FOLDER         where to write the recording: a new or empty folder
--follow RECORDING   walk the tokens of each item of this recording, instead of generating greedily
-n N                 the most tokens after each prompt (default: 32, or all that are followed)
)";

// kengine's stage for each name that llama.cpp gives a tensor. Where a layer has several tensors of one stage, each
// is computed from the one before, such as by a bias or a scale, and the last replaces the others in the recording.
StageNames stage_names(const std::string& architecture) {
    StageNames names;
    auto stage = [&](const char* stage, std::initializer_list<const char*> tensors) {
        for (const char* tensor : tensors) names[tensor] = stage;
    };
    stage("experts", {"ffn_moe_topk"});

    // A name can mean something else in another architecture. Check its graph in src/models/ before adding it here.
    const std::set<std::string> known = {"deepseek2",     "deepseek32", "glm-dsa",  "glm4moe",  "gpt-oss",    "granite",
                                         "granitehybrid", "granitemoe", "kolibri1", "llama",    "minimax-m2", "olmoe",
                                         "qwen2moe",      "qwen35moe",  "qwen3moe", "qwen3next"};
    if (!known.count(architecture)) return names;

    stage("embed", {"embd", "model.embed_tokens", "model.input_embed"});
    stage("attn_in", {"attn_norm"});
    stage("attn_out", {"attn_output.weight", "attn_output.scale", "attn_output.bias", "attn_output", "attn_out"});
    stage("attn_out", {"linear_attn_out", "mamba_out"});
    stage("resid_mid", {"ffn_inp", "attn_residual"});
    stage("moe_in", {"ffn_norm", "attn_post_norm", "post_attn_norm"});
    stage("router", {"ffn_moe_logits"});
    stage("weights", {"ffn_moe_weights", "ffn_moe_weights_softmax", "ffn_moe_weights_norm", "ffn_moe_weights_scaled"});
    stage("moe_shared", {"ffn_shexp", "ffn_shexp_out", "ffn_shexp_gated"});
    // Granite and Llama also name their residual sum ffn_out, but rename it l_out before the graph runs.
    stage("moe_out", {"ffn_moe_out", "ffn_out"});
    stage("resid_out", {"l_out"});
    stage("final_norm", {"result_norm"});

    // gpt-oss applies its softmax after top-k, so what llama.cpp calls probabilities are the logits with their bias.
    if (architecture == "gpt-oss") stage("router", {"ffn_moe_probs"});
    if (architecture == "kolibri1") {
        stage("attn_post", {"attn_post_norm"});
        names.erase("ffn_moe_out");  // It lacks the shared expert, and the sum of the two has no name.
    }
    return names;
}

struct TensorName {
    std::string base;
    int layer = -1;
};

// Splits a name such as "ffn_inp-3". Most graphs do not name attention's output, so a tensor without a name takes
// that of the model's weight that it applies, such as "blk.3.attn_output.weight".
TensorName name_of(const ggml_tensor* tensor) {
    char base[GGML_MAX_NAME], extra;
    int layer;
    if (sscanf(tensor->name, "%[^-]-%d%c", base, &layer, &extra) == 2) return {base, layer};
    if (!string_starts_with(tensor->name, "node_")) return {tensor->name};
    for (const ggml_tensor* operand : tensor->src) {
        if (operand && sscanf(operand->name, "blk.%d.%s", &layer, base) == 2) return {base, layer};
    }
    return {};
}

// A tensor's values in row-major order. The tensor may be on a device, and may be a strided view.
template <typename T>
std::vector<T> values_of(const ggml_tensor* tensor) {
    std::vector<char> bytes(ggml_nbytes(tensor));
    ggml_backend_tensor_get(tensor, bytes.data(), 0, bytes.size());
    std::vector<T> values(ggml_nelements(tensor));
    for (size_t index = 0; index < values.size(); index++) {
        size_t offset = 0, rest = index;
        for (int axis = 0; rest > 0; rest /= tensor->ne[axis++]) offset += rest % tensor->ne[axis] * tensor->nb[axis];
        memcpy(&values[index], &bytes[offset], sizeof(T));
    }
    return values;
}

// A loaded model whose stages are kept as it runs.
class Recorder {
   public:
    explicit Recorder(common_params& params) {
        params.cb_eval = on_tensor;
        params.cb_eval_user_data = this;
        llama_ = common_init_from_params(params);
        if (!llama_->context()) throw std::runtime_error("cannot load " + params.model.path);

        char architecture[64] = "";
        llama_model_meta_val_str(llama_->model(), "general.architecture", architecture, sizeof architecture);
        // The names were empty during loading, so llama.cpp's warm-up run was not recorded.
        stage_names_ = stage_names(architecture);
    }

    llama_context* context() const { return llama_->context(); }
    const llama_vocab* vocab() const { return llama_model_get_vocab(llama_->model()); }
    int vocab_size() const { return llama_vocab_n_tokens(vocab()); }
    const kengine::Tensors& tensors() const { return tensors_; }
    const std::set<std::string>& recorded_stages() const { return recorded_stages_; }

    // Begins an item and feeds its prompt. Returns the most likely next token.
    llama_token start(const Tokens& prompt) {
        if (prompt.empty()) throw std::runtime_error("a prompt has no tokens");
        llama_memory_clear(llama_get_memory(context()), true);
        tensors_ = {};
        position_ = 0;
        return feed(prompt);
    }

    // Feeds tokens, and records the logits after the last one. Returns the most likely next token.
    llama_token feed(Tokens tokens) {
        if (position_ + tokens.size() > llama_n_ctx(context()))
            throw std::runtime_error("the context is full: raise -c");
        // One micro-batch is one run of the graph, so the callback knows the position of each row.
        for (size_t done = 0; done < tokens.size(); done += batch_size_, position_ += batch_size_) {
            batch_size_ = std::min<size_t>(tokens.size() - done, llama_n_ubatch(context()));
            llama_batch batch = llama_batch_get_one(&tokens[done], batch_size_);
            // The last layer computes only the positions whose output is asked for.
            std::vector<int8_t> outputs(batch_size_, true);
            batch.logits = outputs.data();
            if (llama_decode(context(), batch) != 0) throw std::runtime_error("llama.cpp could not decode the tokens");
        }
        const float* logits = llama_get_logits_ith(context(), -1);
        tensors_.set_row("logits", position_ - 1, logits, vocab_size());
        return std::max_element(logits, logits + vocab_size()) - logits;
    }

   private:
    // llama.cpp asks about each tensor of the graph, and calls again with those that are wanted once they are computed.
    static bool on_tensor(ggml_tensor* tensor, bool ask, void* recorder) {
        Recorder& self = *static_cast<Recorder*>(recorder);
        auto [base, layer] = name_of(tensor);
        auto stage = self.stage_names_.find(base);
        // Tokens lie along the second axis, or along the third for the routing weights.
        bool has_every_token = tensor->ne[1] == self.batch_size_ || tensor->ne[2] == self.batch_size_;
        if (ask) return stage != self.stage_names_.end() && has_every_token;
        if (tensor->type == GGML_TYPE_F32) self.keep(stage->second, layer, values_of<float>(tensor));
        if (tensor->type == GGML_TYPE_I32) self.keep(stage->second, layer, values_of<int32_t>(tensor));
        return true;
    }

    template <typename T>
    void keep(const std::string& stage, int layer, const std::vector<T>& values) {
        std::string name = layer < 0 ? stage : "layers." + std::to_string(layer) + "." + stage;
        size_t width = values.size() / batch_size_;
        for (int row = 0; row < batch_size_; row++)
            tensors_.set_row(name, position_ + row, &values[row * width], width);
        recorded_stages_.insert(stage);
    }

    StageNames stage_names_;
    std::set<std::string> recorded_stages_ = {"logits"};
    kengine::Tensors tensors_;
    int position_ = 0;    // The position of the first token of the running micro-batch.
    int batch_size_ = 0;  // The number of tokens in that micro-batch.
    common_init_result_ptr llama_;
};

// Generates greedily. The last token is not fed, because nothing is predicted from it.
void generate(const common_params& params, Recorder& recorder, kengine::Recording& recording) {
    size_t limit = params.n_predict < 0 ? kDefaultTokens : params.n_predict;
    Tokens prompt = common_tokenize(recorder.context(), params.prompt, /*add_special=*/true, /*parse_special=*/true);
    Tokens generated = {recorder.start(prompt)};
    while (generated.size() < limit) {
        if (!params.sampling.ignore_eos && llama_vocab_is_eog(recorder.vocab(), generated.back())) break;
        generated.push_back(recorder.feed({generated.back()}));
    }
    recording.add_item({{"input_ids", prompt}, {"generated_ids", generated}}, recorder.tensors());
}

// Walks the tokens that another recording's tensors come from, whatever this model would have chosen.
void follow(const std::string& folder, const common_params& params, Recorder& recorder, kengine::Recording& recording) {
    std::ifstream lines(folder + "/generations.jsonl");
    if (lines.peek() == EOF) throw std::runtime_error("cannot read items from " + folder + "/generations.jsonl");
    for (std::string line; std::getline(lines, line);) {
        Json item = Json::parse(line);
        Tokens prompt = item.at("input_ids");
        Tokens followed = item.at(item["followed_ids"].is_null() ? "generated_ids" : "followed_ids");
        if (params.n_predict > 0 && followed.size() > size_t(params.n_predict)) followed.resize(params.n_predict);

        recorder.start(prompt);
        for (size_t step = 0; step + 1 < followed.size(); step++) recorder.feed({followed[step]});
        Json tokens = {{"input_ids", prompt}, {"followed_ids", followed}};
        if (item.contains("id")) tokens["id"] = item["id"];
        recording.add_item(tokens, recorder.tensors());
    }
}

// The coarsest type that keys or values pass through. Flash attention casts an f32 cache to f16.
const char* kv_cache_type(const common_params& params) {
    auto resolution = [](ggml_type type) { return std::pair(ggml_row_size(type, 256), type != GGML_TYPE_BF16); };
    ggml_type attention = params.flash_attn_type == LLAMA_FLASH_ATTN_TYPE_DISABLED ? GGML_TYPE_F32 : GGML_TYPE_F16;
    return ggml_type_name(std::min({params.cache_type_k, params.cache_type_v, attention},
                                   [&](ggml_type a, ggml_type b) { return resolution(a) < resolution(b); }));
}

// Removes a flag and its value from the arguments, since llama.cpp's parser refuses flags that are not its own.
std::optional<std::string> take_flag(std::vector<char*>& arguments, const std::string& flag) {
    auto found = std::find(arguments.begin(), arguments.end(), flag);
    if (found == arguments.end()) return std::nullopt;
    if (found + 1 == arguments.end() || !*found[1]) throw std::runtime_error(flag + " needs a folder");
    std::string value = found[1];
    arguments.erase(found, found + 2);
    return value;
}

}  // namespace

int main(int argc, char** argv) try {
    std::vector<char*> arguments(argv, argv + argc);
    std::optional<std::string> out = take_flag(arguments, "--out"), followed = take_flag(arguments, "--follow");
    common_params params;
    params.n_ctx = kDefaultContext;
    common_init();
    auto print_usage = [](int, char**) { fputs(kUsage, stdout); };
    if (!common_params_parse(arguments.size(), arguments.data(), params, LLAMA_EXAMPLE_COMMON, print_usage)) return 2;
    if (!out) throw std::runtime_error("--out FOLDER is required");
    if (followed.has_value() != params.prompt.empty()) throw std::runtime_error("give one of -p, -f and --follow");
    if (params.n_predict == 0) throw std::runtime_error("-n must be at least 1");
    if (!params.lora_adapters.empty() || !params.control_vectors.empty()) {
        throw std::runtime_error("LoRA adapters and control vectors change what the graph's tensors mean");
    }

    kengine::Recording recording(*out);
    llama_backend_init();
    llama_numa_init(params.numa);
    if (llama_supports_gpu_offload() && params.n_gpu_layers != 0) {
        fputs("warning: a GPU rounds otherwise than the recording declares; --device none runs on the CPU\n", stderr);
    }
    Recorder recorder(params);
    if (followed) {
        follow(*followed, params, recorder, recording);
    } else {
        generate(params, recorder, recording);
    }
    // "int8" declares that each product's input is rounded as the CPU backend does for the type of its weights.
    recording.finish({{"engine", std::string("llama.cpp ") + llama_build_info()},
                      {"precision", "int8"},
                      {"kv_cache", kv_cache_type(params)},
                      {"model", {{"vocab_size", recorder.vocab_size()}}}});

    fprintf(stderr, "recorded in %s:", out->c_str());
    for (const std::string& stage : recorder.recorded_stages()) fprintf(stderr, " %s", stage.c_str());
    fputs("\n", stderr);
    return 0;
} catch (const std::exception& error) {
    fprintf(stderr, "error: %s\n", error.what());
    return 2;
}
