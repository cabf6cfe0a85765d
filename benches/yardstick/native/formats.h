// ggml's type for each kind of weights.
#pragma once
#include <ggml.h>
#include <strings.h>

#include <optional>

inline std::optional<ggml_type> type_named(const char *kind) {
    for (int type = 0; type < GGML_TYPE_COUNT; type++) {
        const char *name = ggml_type_name(ggml_type(type));
        if (name && !strcasecmp(name, kind)) return ggml_type(type);
    }
    return std::nullopt;
}
