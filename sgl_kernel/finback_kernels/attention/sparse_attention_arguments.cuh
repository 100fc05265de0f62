// The arguments of the three kernels of sparse attention.
//
// If RATIO is not 0, `entry_slots` is the page table and every visible entry counts.
#pragma once
#include "attention/sparse_attention_keys.cuh"

constexpr int TOKENS_PER_ENTRY = RATIO ? RATIO : 1, PER_PAGE = RATIO ? PAGE_ENTRIES : 1;

struct Arguments {
  const uint4* q;
  const float *rope, *sink;
  Cache window;
  const int* window_slots;
  Cache entries;
  const int* entry_slots;
  uint4* values;
  float* scales;
  const int *positions, *req_indices;
  int table_stride, num_items;
  float norm_eps;
};
