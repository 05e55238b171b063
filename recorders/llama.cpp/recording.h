// Writes a kengine recording from any engine. The format is described in docs/recordings.md.
//
//     kengine::Recording recording("out");
//     kengine::Tensors tensors;
//     tensors.set_row("layers.0.attn_out", position, values, hidden_size);  // for each stage and position
//     recording.add_item({{"input_ids", prompt}, {"generated_ids", answer}}, tensors);
//     recording.finish({{"engine", "my port"}, {"precision", "f32"}});

#pragma once

#include <cstdint>
#include <filesystem>
#include <fstream>
#include <map>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>

#include <nlohmann/json.hpp>

namespace kengine {

using Json = nlohmann::ordered_json;

// The tensors of one item. Each has a row for every position at which it was recorded.
class Tensors {
   public:
    // Replaces any earlier row of this tensor at this position. The rows of a tensor all have one type and width.
    template <typename T>
    void set_row(const std::string& name, int32_t position, const T* values, size_t width) {
        static_assert(std::is_same_v<T, float> || std::is_same_v<T, int32_t>);
        Tensor& tensor = tensors_[name];
        tensor.dtype = std::is_same_v<T, float> ? "F32" : "I32";
        tensor.width = width;
        tensor.rows[position].assign(reinterpret_cast<const char*>(values), width * sizeof(T));
    }

    // Writes a safetensors file, in which each tensor NAME is followed by NAME.positions. The host is little-endian.
    void write(std::ostream& file) const {
        Json header = Json::object();
        size_t end = 0;
        auto declare = [&](const std::string& name, const char* dtype, const Json& shape, size_t bytes) {
            header[name] = {{"dtype", dtype}, {"shape", shape}, {"data_offsets", {end, end + bytes}}};
            end += bytes;
        };
        for (const auto& [name, tensor] : tensors_) {
            size_t rows = tensor.rows.size();
            declare(name, tensor.dtype, {rows, tensor.width}, rows * tensor.width * kValueBytes);
            declare(name + ".positions", "I32", Json::array({rows}), rows * kValueBytes);
        }

        std::string text = header.dump();
        write_number<uint64_t>(file, text.size());
        file << text;
        for (const auto& [name, tensor] : tensors_) {
            for (const auto& [position, bytes] : tensor.rows) file << bytes;
            for (const auto& [position, bytes] : tensor.rows) write_number<int32_t>(file, position);
        }
    }

   private:
    static constexpr size_t kValueBytes = 4;

    struct Tensor {
        const char* dtype;
        size_t width;
        std::map<int32_t, std::string> rows;  // Each row's bytes, by ascending position.
    };

    template <typename T>
    static void write_number(std::ostream& file, T number) {
        file.write(reinterpret_cast<const char*>(&number), sizeof number);
    }

    std::map<std::string, Tensor> tensors_;
};

class Recording {
   public:
    // Refuses a folder that is not empty. Nothing is written until the first item is added.
    explicit Recording(std::filesystem::path folder) : folder_(std::move(folder)) {
        if (exists(folder_) && !(is_directory(folder_) && is_empty(folder_))) {
            throw std::runtime_error(folder_.string() + " exists and is not an empty folder");
        }
    }

    // `tokens` is the item's line in generations.jsonl: `input_ids`, with `generated_ids` or `followed_ids`.
    void add_item(const Json& tokens, const Tensors& tensors) {
        append("stage-dump/pass-" + std::to_string(items_++) + ".safetensors",
               [&](std::ostream& file) { tensors.write(file); });
        append("generations.jsonl", [&](std::ostream& file) { file << tokens << '\n'; });
    }

    // Writes run.json, which marks the recording as complete. `fields` must declare the `precision`.
    void finish(const Json& fields) {
        Json run = {{"format_version", 1}, {"job", "record"}, {"finished", true}};
        run.update(fields);
        append("run.json", [&](std::ostream& file) { file << run.dump(2) << '\n'; });
    }

   private:
    template <typename Write>
    void append(const std::string& name, Write write) {
        std::filesystem::path path = folder_ / name;
        create_directories(path.parent_path());
        std::ofstream file(path, std::ios::binary | std::ios::app);
        write(file);
        file.close();
        if (!file) throw std::runtime_error("cannot write " + path.string());
    }

    std::filesystem::path folder_;
    size_t items_ = 0;
};

}  // namespace kengine
