// Attention on the CPU for the few tokens of a decoding step.
//
// ggml's flash attention reads prompts quickly, but decodes one head and one position at a time,
// and mostly waits for memory. Here the heads that share keys take each block of positions
// together, while the next block is being fetched. Any other case is left to ggml.

#include "common.h"
#include "ops.h"
#include "vec.h"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace {

constexpr int LANES = 8, BLOCK = 32, MOST_ROWS = 16, WIDEST_HEAD = 256, CACHE_LINE = 64;

typedef float floats __attribute__((vector_size(LANES * sizeof(float)), aligned(4), may_alias));

// One token and one head, with its softmax so far.
struct Row {
    const float *       query;
    const ggml_fp16_t * mask;
    float *             output;
    float               highest, total;
};

// One sequence's keys or values for one head.
struct Cache {
    const char *    data;
    size_t          stride;
    int             width;
    const int32_t * cells;  // By position, if positions are not cells.

    int64_t cell(int64_t position) const { return cells ? cells[position] : position; }

    void read(int64_t position, float * into) const {
        ggml_cpu_fp16_to_fp32((const ggml_fp16_t *) (data + cell(position) * stride), into, width);
    }

    void prefetch(int64_t position) const {
        for (size_t byte = 0; byte < width * sizeof(ggml_fp16_t); byte += CACHE_LINE) {
            __builtin_prefetch(data + cell(position) * stride + byte);
        }
    }
};

float dot(const float * a, const float * b, int width) {
    floats even = {}, odd = {};
    for (int i = 0; i < width; i += 2 * LANES) {
        even += *(const floats *) (a + i) * *(const floats *) (b + i);
        odd  += *(const floats *) (a + i + LANES) * *(const floats *) (b + i + LANES);
    }
    even += odd;
    return ((even[0] + even[4]) + (even[1] + even[5])) + ((even[2] + even[6]) + (even[3] + even[7]));
}

// output = output * kept + the weighted sum of the values.
void accumulate(float * output, float kept, const float * weights, const float * values, int count, int width) {
    for (int i = 0; i < width; i += 4 * LANES) {
        floats * into = (floats *) (output + i);
        floats sums[4] = { into[0] * kept, into[1] * kept, into[2] * kept, into[3] * kept };
        for (int j = 0; j < count; j++) {
            for (int part = 0; part < 4; part++) {
                sums[part] += weights[j] * ((const floats *) (values + j * width + i))[part];
            }
        }
        std::memcpy(into, sums, sizeof sums);
    }
}

void attend(Row * rows, int row_count, const Cache & keys, const Cache & values, int64_t length, float scale) {
    const auto is_seen = [&](int64_t position) {
        return keys.cell(position) >= 0 && std::any_of(rows, rows + row_count, [&](const Row & row) {
            return GGML_CPU_FP16_TO_FP32(row.mask[position]) != -INFINITY;
        });
    };
    int64_t next = 0, block[BLOCK], ahead[BLOCK];
    const auto look_ahead = [&] {
        int count = 0;
        for (; next < length && count < BLOCK; next++) {
            if (is_seen(next)) {
                keys.prefetch(next);
                values.prefetch(next);
                ahead[count++] = next;
            }
        }
        return count;
    };

    alignas(CACHE_LINE) float k[BLOCK * WIDEST_HEAD], v[BLOCK * WIDEST_HEAD], scores[BLOCK];
    for (int count = look_ahead(), coming; count; count = coming) {
        std::copy_n(ahead, count, block);
        for (int j = 0; j < count; j++) {
            keys.read(block[j], k + j * keys.width);
            values.read(block[j], v + j * values.width);
        }
        coming = look_ahead();
        for (Row * row = rows; row < rows + row_count; row++) {
            float highest = row->highest;
            for (int j = 0; j < count; j++) {
                scores[j] = GGML_CPU_FP16_TO_FP32(row->mask[block[j]]);
                if (scores[j] != -INFINITY) {
                    scores[j] += scale * dot(row->query, k + j * keys.width, keys.width);
                    highest = std::max(highest, scores[j]);
                }
            }
            if (highest != -INFINITY) {
                const float kept = std::exp(row->highest - highest);
                row->total   = row->total * kept + ggml_vec_soft_max_f32(count, scores, scores, highest);
                row->highest = highest;
                accumulate(row->output, kept, scores, v, count, values.width);
            }
        }
    }
    for (Row * row = rows; row < rows + row_count; row++) {
        ggml_vec_scale_f32(values.width, row->output, row->total ? 1 / row->total : 0);
    }
}

bool is_plain_decoding(const ggml_compute_params * params, const ggml_tensor * dst) {
    const ggml_tensor * q = dst->src[0], * k = dst->src[1], * v = dst->src[2];
    const auto suits = [](const ggml_tensor * cache) {
        return cache->type == GGML_TYPE_F16 && cache->ne[0] % (4 * LANES) == 0 && cache->ne[0] <= WIDEST_HEAD;
    };
    const bool has_mask = dst->src[3], has_sinks = dst->src[4];
    const bool has_alibi = ggml_get_op_params_f32(dst, 1), has_softcap = ggml_get_op_params_f32(dst, 2);
    return !params->use_ref && q->type == GGML_TYPE_F32 && q->ne[1] < (int64_t) ggml_fa_tile_config::Q &&
           suits(k) && suits(v) && k->ne[2] == v->ne[2] && k->ne[3] == v->ne[3] &&
           has_mask && !has_sinks && !has_alibi && !has_softcap;
}

const char * at(const ggml_tensor * tensor, int64_t i1, int64_t i2, int64_t i3) {
    return (const char *) tensor->data + i1 * tensor->nb[1] + i2 * tensor->nb[2] + i3 * tensor->nb[3];
}

}  // namespace

// ggml-cpu.c is compiled to call this in place of ggml_compute_forward_flash_attn_ext.
extern "C" void gearshift_flash_attention(const ggml_compute_params * params, ggml_tensor * dst) {
    if (!is_plain_decoding(params, dst)) {
        return ggml_compute_forward_flash_attn_ext(params, dst);
    }
    const ggml_tensor * q = dst->src[0], * k = dst->src[1], * v = dst->src[2];
    const ggml_tensor * mask = dst->src[3], * cells = dst->src[5];
    const int64_t tokens = q->ne[1], all_rows = tokens * q->ne[2], rows_a_head = all_rows / k->ne[2];
    const int64_t last = all_rows * (params->ith + 1) / params->nth;

    for (int64_t sequence = 0; sequence < q->ne[3]; sequence++) {
        const int64_t stream = sequence / (q->ne[3] / k->ne[3]);
        const auto * cell_of = cells ? (const int32_t *) at(cells, sequence, 0, 0) : nullptr;
        for (int64_t first = all_rows * params->ith / params->nth, end; first < last; first = end) {
            const int64_t kv_head = first / rows_a_head;
            end = std::min({ last, first + MOST_ROWS, (kv_head + 1) * rows_a_head });
            Row rows[MOST_ROWS];
            for (int64_t i = first; i < end; i++) {
                const int64_t head = i / tokens, token = i % tokens;
                float * output = (float *) at(dst, head, token, sequence);
                std::fill_n(output, v->ne[0], 0.0f);
                rows[i - first] = {
                    (const float *) at(q, token, head, sequence),
                    (const ggml_fp16_t *) at(mask, token, head % mask->ne[2], sequence % mask->ne[3]),
                    output, -INFINITY, 0.0f,
                };
            }
            const Cache keys   = { at(k, 0, kv_head, stream), k->nb[1], (int) k->ne[0], cell_of };
            const Cache values = { at(v, 0, kv_head, stream), v->nb[1], (int) v->ne[0], cell_of };
            attend(rows, end - first, keys, values, cells ? cells->ne[0] : k->ne[1], ggml_get_op_params_f32(dst, 0));
        }
    }
}
