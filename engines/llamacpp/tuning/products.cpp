// Matrix products with quantised weights on the CPU. Any case not handled here is left to ggml.
//
// For one token, the time goes to waiting for weights, so they are asked for well ahead. For
// several, ggml's q8_0 kernel scales each row's block on its own, which costs more than the
// multiplying. Here sixteen rows are first interleaved, so that one instruction scales eight.

#include "ggml-cpu-impl.h"
#include "ggml-cpu.h"
#include "llamafile/sgemm.h"
#include "simd-mappings.h"

#define GGML_COMMON_DECL_CPP
#include "ggml-common.h"

#include <algorithm>
#include <cstring>
#include <vector>

namespace {

constexpr size_t CACHE_LINE = 64, BYTES_AHEAD = 2048;

// output = weights × tokens. Strides count blocks, or floats for the output.
struct Product {
    int64_t      rows, columns, blocks;
    const void * weights;
    int64_t      weights_stride;
    const void * tokens;
    int64_t      tokens_stride;
    float *      output;
    int64_t      output_stride;
};

void multiply_one_token(const ggml_compute_params & thread, const Product & p, ggml_type type) {
    const ggml_vec_dot_t dot = ggml_get_type_traits_cpu(type)->vec_dot;
    const size_t  row_bytes = p.weights_stride * ggml_type_size(type);
    const int64_t width = p.blocks * ggml_blck_size(type), last = p.rows * (thread.ith + 1) / thread.nth;
    for (int64_t row = p.rows * thread.ith / thread.nth; row < last; row++) {
        const char * weights = (const char *) p.weights + row * row_bytes;
        for (size_t byte = 0; byte < row_bytes; byte += CACHE_LINE) {
            __builtin_prefetch(weights + std::max(BYTES_AHEAD, row_bytes) + byte);
        }
        dot(width, p.output + row, 0, weights, 0, p.tokens, 0, 1);
    }
}

#if defined(__AVX2__) && defined(__FMA__)

constexpr int LANES = 8, HALVES = 2, PANEL_ROWS = LANES * HALVES, QUADS = QK8_0 / 4, MOST_COLUMNS = 4;

#if defined(__AVX512VNNI__) && defined(__AVX512VL__)
#define DOT_QUADS _mm256_dpbusd_epi32
#elif defined(__AVXVNNI__)
#define DOT_QUADS _mm256_dpbusd_avx_epi32
#endif

#ifdef DOT_QUADS
// The instruction wants one side unsigned, so weights are stored with this much added.
constexpr int BIAS = 128;

__m256i add_products(__m256i sums, __m256i weights, __m256i token) {
    return DOT_QUADS(sums, weights, token);
}
#else
constexpr int BIAS = 0;

__m256i add_products(__m256i sums, __m256i weights, __m256i token) {
    const __m256i pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(weights), _mm256_sign_epi8(token, weights));
    return _mm256_add_epi32(sums, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
}
#endif

// One block of sixteen rows. Each lane of a vector holds four weights of one row.
struct PanelBlock {
    __m256i quads[QUADS][HALVES];
    __m256  scales[HALVES];
};

struct TokenBlock {
    float   scale;
    int32_t unbias;
};

void interleave(const block_q8_0 * first_row, int64_t stride, PanelBlock & into, int half) {
    __m256i rows[LANES], pairs[LANES];
    alignas(16) ggml_fp16_t scales[LANES];
    for (int i = 0; i < LANES; i++) {
        const block_q8_0 & block = first_row[i * stride];
        rows[i]   = _mm256_xor_si256(_mm256_loadu_si256((const __m256i *) block.qs), _mm256_set1_epi8((char) BIAS));
        scales[i] = block.d;
    }
    for (int i = 0; i < LANES; i += 2) {
        pairs[i]     = _mm256_unpacklo_epi32(rows[i], rows[i + 1]);
        pairs[i + 1] = _mm256_unpackhi_epi32(rows[i], rows[i + 1]);
    }
    for (int i = 0; i < LANES; i += 2) {
        const int from = i / 4 * 4 + i % 4 / 2;
        rows[i]     = _mm256_unpacklo_epi64(pairs[from], pairs[from + 2]);
        rows[i + 1] = _mm256_unpackhi_epi64(pairs[from], pairs[from + 2]);
    }
    for (int i = 0; i < 4; i++) {
        into.quads[i][half]     = _mm256_permute2x128_si256(rows[i], rows[i + 4], 0x20);
        into.quads[i + 4][half] = _mm256_permute2x128_si256(rows[i], rows[i + 4], 0x31);
    }
    into.scales[half] = _mm256_cvtph_ps(_mm_load_si128((const __m128i *) scales));
}

// Meanwhile it fetches `lines` of `coming` for each block.
template <int COLUMNS>
void multiply_panel(const Product & p, const PanelBlock * panel, const TokenBlock * summaries, int64_t row,
                    int64_t column, const char * coming, int lines) {
    const auto * tokens = (const block_q8_0 *) p.tokens + column * p.tokens_stride;
    summaries += column * p.blocks;
    __m256 totals[COLUMNS][HALVES] = {};
    for (int64_t b = 0; b < p.blocks; b++) {
        for (int line = 0; line < lines; line++) {
            __builtin_prefetch(coming + (b * lines + line) * CACHE_LINE, 0, 2);
        }
        __m256i sums[COLUMNS][HALVES];
        for (int c = 0; c < COLUMNS; c++) {
            sums[c][0] = sums[c][1] = _mm256_set1_epi32(summaries[c * p.blocks + b].unbias);
        }
#pragma GCC unroll 8
        for (int q = 0; q < QUADS; q++) {
            for (int c = 0; c < COLUMNS; c++) {
                int32_t quad;
                std::memcpy(&quad, tokens[c * p.tokens_stride + b].qs + 4 * q, sizeof quad);
                for (int h = 0; h < HALVES; h++) {
                    sums[c][h] = add_products(sums[c][h], panel[b].quads[q][h], _mm256_set1_epi32(quad));
                }
            }
        }
        for (int c = 0; c < COLUMNS; c++) {
            for (int h = 0; h < HALVES; h++) {
                const __m256 scale = panel[b].scales[h] * summaries[c * p.blocks + b].scale;
                totals[c][h] = _mm256_fmadd_ps(_mm256_cvtepi32_ps(sums[c][h]), scale, totals[c][h]);
            }
        }
    }
    for (int c = 0; c < COLUMNS; c++) {
        std::memcpy(p.output + (column + c) * p.output_stride + row, totals[c], sizeof totals[c]);
    }
}

void multiply_q8_0(const ggml_compute_params & thread, const Product & p) {
    thread_local std::vector<PanelBlock> panel;
    thread_local std::vector<TokenBlock> summaries;
    panel.resize(p.blocks);
    summaries.resize(p.columns * p.blocks);
    for (int64_t column = 0; column < p.columns; column++) {
        for (int64_t b = 0; b < p.blocks; b++) {
            const block_q8_0 & block = ((const block_q8_0 *) p.tokens)[column * p.tokens_stride + b];
            int32_t sum = 0;
            for (const int8_t value : block.qs) {
                sum += value;
            }
            summaries[column * p.blocks + b] = { GGML_CPU_FP16_TO_FP32(block.d), -BIAS * sum };
        }
    }

    constexpr decltype(&multiply_panel<1>) by_columns[] = {
        multiply_panel<1>, multiply_panel<2>, multiply_panel<3>, multiply_panel<MOST_COLUMNS>,
    };
    const int64_t passes = (p.columns + MOST_COLUMNS - 1) / MOST_COLUMNS, panels = p.rows / PANEL_ROWS;
    const int     all_lines = PANEL_ROWS * sizeof(block_q8_0) / CACHE_LINE + 1, lines = (all_lines + passes - 1) / passes;
    for (int64_t i = panels * thread.ith / thread.nth; i < panels * (thread.ith + 1) / thread.nth; i++) {
        const auto * weights = (const block_q8_0 *) p.weights + i * PANEL_ROWS * p.weights_stride;
        for (int64_t b = 0; b < p.blocks; b++) {
            for (int half = 0; half < HALVES; half++) {
                interleave(weights + half * LANES * p.weights_stride + b, p.weights_stride, panel[b], half);
            }
        }
        const auto * next = (const char *) (weights + PANEL_ROWS * p.weights_stride);
        for (int64_t pass = 0; pass < passes; pass++) {
            const int64_t column = p.columns * pass / passes, end = p.columns * (pass + 1) / passes;
            by_columns[end - column - 1](p, panel.data(), summaries.data(), i * PANEL_ROWS, column,
                                         next + pass * lines * p.blocks * CACHE_LINE, pass * lines < all_lines ? lines : 0);
        }
    }
}

#endif

}  // namespace

// ggml-cpu.c is compiled to call this in place of llamafile_sgemm. False leaves the work to ggml.
extern "C" bool gearshift_product(const ggml_compute_params * thread, int64_t m, int64_t n, int64_t k, const void * a,
                                  int64_t lda, const void * b, int64_t ldb, void * c, int64_t ldc, int a_type,
                                  int b_type, int c_type) {
    const auto    type    = (ggml_type) a_type;
    const Product product = { m, n, k, a, lda, b, ldb, (float *) c, ldc };
    if (!thread->use_ref && ggml_is_quantized(type) && b_type == ggml_get_type_traits_cpu(type)->vec_dot_type &&
        c_type == GGML_TYPE_F32) {
        if (n == 1) {
            multiply_one_token(*thread, product, type);
            return true;
        }
#if defined(__AVX2__) && defined(__FMA__)
        if (type == GGML_TYPE_Q8_0 && n > 1 && m % PANEL_ROWS == 0) {
            multiply_q8_0(*thread, product);
            return true;
        }
#endif
    }
    return llamafile_sgemm(thread, m, n, k, a, lda, b, ldb, c, ldc, a_type, b_type, c_type);
}
