// `kengine probe build` writes build/probe.h from wit/. A function returns false, with a message, to stop the run.
#include <stdlib.h>

#include "probe.h"

static uint32_t layers, experts;
static uint32_t *counts; // By layer and expert.

static uint32_t integer_fact(const char *name) {
    probe_string_t key;
    kengine_probe_model_value_t value;
    probe_string_set(&key, name);
    return kengine_probe_model_fact(&key, &value) ? (uint32_t)value.val.integer : 0;
}

// The engine frees what is returned, so it must come from malloc.
void exports_kengine_probe_lifecycle_describe(exports_kengine_probe_lifecycle_manifest_t *manifest) {
    *manifest = (exports_kengine_probe_lifecycle_manifest_t){.hooks = {calloc(1, sizeof *manifest->hooks.ptr), 1}};
    probe_string_dup(&manifest->name, "probe-name");
    probe_string_dup(&manifest->version, "0.1.0");
    probe_string_dup(&manifest->about, "Counts the tokens that each expert gets");
    probe_string_dup(&manifest->hooks.ptr[0].hook, "routing");
    manifest->hooks.ptr[0].access = KENGINE_PROBE_TYPES_ACCESS_READ;
}

bool exports_kengine_probe_lifecycle_configure(kengine_probe_host_borrow_setup_t setup, probe_string_t *error) {
    layers = integer_fact("layers");
    experts = integer_fact("experts");
    counts = calloc(layers * experts, sizeof *counts);
    return kengine_probe_host_method_setup_subscribe_routing(setup, NULL, KENGINE_PROBE_TYPES_ACCESS_READ, error);
}

bool exports_kengine_probe_routing_hook_on_routing(uint32_t layer, kengine_probe_host_borrow_routing_t routing,
                                                   probe_string_t *error) {
    probe_list_option_u32_t slots;
    kengine_probe_host_method_routing_experts(routing, &slots);
    for (size_t slot = 0; slot < slots.len; slot++) {
        if (slots.ptr[slot].is_some) counts[layer * experts + slots.ptr[slot].val]++;
    }
    probe_list_option_u32_free(&slots);
    return true;
}

bool exports_kengine_probe_lifecycle_finish(probe_string_t *error) {
    enum { COLUMNS = 3 };
    const char *names[COLUMNS] = {"layer", "expert", "tokens"};
    uint32_t row[COLUMNS];
    kengine_probe_output_column_spec_t specs[COLUMNS];
    kengine_probe_output_column_t columns[COLUMNS];
    for (int index = 0; index < COLUMNS; index++) {
        probe_string_set(&specs[index].name, names[index]);
        specs[index].kind = KENGINE_PROBE_TYPES_COLUMN_KIND_UINT32;
        columns[index] = (kengine_probe_output_column_t){
            .cells = {.tag = KENGINE_PROBE_TYPES_CELLS_UINT32, .val.uint32 = {&row[index], 1}},
        };
    }

    probe_string_t name;
    kengine_probe_output_own_table_t table;
    probe_string_set(&name, "counts");
    if (!kengine_probe_output_open_table(&name, &(kengine_probe_output_list_column_spec_t){specs, COLUMNS}, &table, error)) {
        return false;
    }
    for (uint32_t cell = 0; cell < layers * experts; cell++) {
        if (counts[cell] == 0) continue;
        row[0] = cell / experts, row[1] = cell % experts, row[2] = counts[cell];
        kengine_probe_output_method_table_append(kengine_probe_output_borrow_table(table),
                                                 &(kengine_probe_output_list_column_t){columns, COLUMNS});
    }
    kengine_probe_output_table_drop_own(table);
    return true;
}
