#include <cudaTypedefs.h>
#include <pthread.h>
#include <stdatomic.h>

#include "core/error.h"
#include "gpu/launch.h"
#include "gpu/plans.h"
#include "gpu/wgmma_shape.h"

enum { BAND_TILES = 16 };  // tiles of tokens that run together against the same weights

static PFN_cuTensorMapEncodeTiled_v12000 encode_tensor_map;
static pthread_once_t looked_up = PTHREAD_ONCE_INIT;

static void look_up_encoder(void) {
  encode_tensor_map = (PFN_cuTensorMapEncodeTiled_v12000)ffn_gpu_driver_function("cuTensorMapEncodeTiled");
}

// A 16-bit matrix of `lines` dense lines. Boxes are swizzled over their whole width.
static bool map_matrix(CUtensorMap *map, const void *data, int64_t lines, int64_t length, int64_t stride, int box_lines,
                       int box_length) {
  const CUtensorMapSwizzle swizzle = box_length == 64   ? CU_TENSOR_MAP_SWIZZLE_128B
                                     : box_length == 32 ? CU_TENSOR_MAP_SWIZZLE_64B
                                                        : CU_TENSOR_MAP_SWIZZLE_32B;
  return encode_tensor_map &&
         encode_tensor_map(map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 2, (void *)data,
                           (cuuint64_t[]){(cuuint64_t)length, (cuuint64_t)lines},
                           (cuuint64_t[]){(cuuint64_t)stride * 2},
                           (cuuint32_t[]){(cuuint32_t)box_length, (cuuint32_t)box_lines}, (cuuint32_t[]){1, 1},
                           CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                           CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
}

static bool map_operand(ffn_operand_maps *maps, const ffn_operand *matrix, bool transposed, int64_t rows, int64_t k,
                        int tile_rows) {
  if (transposed) return map_matrix(&maps->whole, matrix->data, k, rows, matrix->column_stride, FFN_TILE_DEPTH, 64);
  const int rest = (int)(rows % tile_rows);
  return (rows < tile_rows ||
          map_matrix(&maps->whole, matrix->data, rows, k, matrix->row_stride, tile_rows, FFN_TILE_DEPTH)) &&
         (rest == 0 || map_matrix(&maps->last, matrix->data, rows, k, matrix->row_stride, rest, FFN_TILE_DEPTH));
}

static bool can_store_boxes(const ffn_product *p, ffn_tile_layout layout) {
  return p->out_dtype == p->dtype && !p->addend[0].data && !p->addend[1].data && (!p->gated || p->gate.plain) &&
         !layout.interleaved && p->n % 8 == 0 && p->out_stride > 0 && p->out_stride < INT64_C(1) << 39 &&
         ffn_runs_aligned(p->out, p->out_stride);
}

static bool map_operands(const ffn_product *p, int width, ffn_wgmma_plan *plan) {
  pthread_once(&looked_up, look_up_encoder);
  const ffn_tile_layout layout = plan->layout;
  bool mapped = map_operand(&plan->x, &p->x, layout.x_transposed, p->m, p->k, plan->warpgroups * FFN_WGMMA_ROWS);
  for (int i = 0; i < (layout.interleaved ? 1 : ffn_weight_count(p)); i++)
    mapped &= map_operand(&plan->weight[i], &p->weight[i], layout.weight_transposed,
                          layout.interleaved ? 2 * p->n : p->n, p->k, width / ffn_weight_count(p));
  if (plan->stores_boxes)
    mapped &=
        map_matrix(&plan->out, p->out, p->m, p->n, p->out_stride, 16, ffn_wgmma_box_width(width / ffn_weight_count(p)));
  return mapped;
}

// A cluster stays within one group of multiprocessors, and the groups differ from chip to chip, so ask the driver once.
static ffn_wgmma_chip chip_of(const ffn_context *context) {
  static _Atomic int known[FFN_GPU_MAX_DEVICES][FFN_WGMMA_MAX_CLUSTER + 1];
  const ffn_gpu_facts *gpu = ffn_gpu_facts_of(context);
  ffn_wgmma_chip chip = {.shared_bytes = gpu->shared_bytes, .resident = {0, gpu->multiprocessors}};
  for (int size = 2; size <= FFN_WGMMA_MAX_CLUSTER; size++) {
    _Atomic int *resident = &known[context->device_index][size];
    if (*resident == 0)
      *resident =
          ffn_gpu_resident_clusters(context, &(ffn_gpu_launch){.kernel = ffn_wgmma_kernel_bfloat16(FFN_WGMMA_MAX_WIDTH),
                                                               .blocks = size,
                                                               .threads = ffn_wgmma_threads(FFN_WGMMA_MAX_WIDTH),
                                                               .shared_bytes = gpu->shared_bytes,
                                                               .cluster = size});
    chip.resident[size] = *resident;
  }
  return chip;
}

ffn_status ffn_run_wgmma(const ffn_context *context, const char *name, const ffn_product *product) {
  const ffn_wgmma_chip chip = chip_of(context);
  const ffn_tile_layout layout = ffn_tile_layout_of(product);
  const ffn_wgmma_shape shape = ffn_wgmma_choose_shape(&chip, product, layout);

  ffn_wgmma_plan plan = {.layout = layout,
                         .stores_boxes = shape.splits == 1 && can_store_boxes(product, layout),
                         .weights_read_once = shape.unit_rows == 1,
                         .pair = shape.pair,
                         .warpgroups = shape.warpgroups,
                         .splits = shape.splits,
                         .stages = shape.stages,

                         .unit_rows = (int)shape.unit_rows,
                         .unit_columns = (int)shape.unit_columns,

                         .band = BAND_TILES / shape.pair};
  if (!map_operands(product, shape.width, &plan))
    return ffn_fail(FFN_DEVICE_ERROR, "could not describe an operand to the GPU's copy engine");

  const int64_t clusters = ffn_min(shape.unit_rows * shape.unit_columns, chip.resident[shape.cluster]);
  const ffn_gpu_launch launch = {
      .name = name,
      .kernel = (product->dtype == FFN_BFLOAT16 ? ffn_wgmma_kernel_bfloat16 : ffn_wgmma_kernel_float16)(shape.width),
      .blocks = clusters * shape.cluster,
      .threads = ffn_wgmma_threads(shape.width),
      .shared_bytes = chip.shared_bytes,
      .cluster = shape.cluster,
      .overlaps = true};
  return ffn_gpu_start(context, &launch, (const void *[]){product, &plan});
}
