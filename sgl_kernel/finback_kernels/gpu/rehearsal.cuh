// A kernel that has started early can run its code once before its wait, to bring that into the instruction caches.
// Such a rehearsal stores under a predicate: with a branch, it would skip the code that computes the values.
#pragma once
#include "gpu/hopper.cuh"

#define IF_FIRST_OPERAND(instruction) "{ .reg .pred p; setp.ne.u32 p, %0, 0; @p " instruction "; }"

DEVICE void store_if(u32 wanted, uint4* target, uint4 v) {
  asm volatile(IF_FIRST_OPERAND("st.global.v4.u32 [%1], {%2, %3, %4, %5}")
               ::"r"(wanted), "l"(target), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w));
}
DEVICE void store_if(u32 wanted, uint2* target, uint2 v) {
  asm volatile(IF_FIRST_OPERAND("st.global.v2.u32 [%1], {%2, %3}")::"r"(wanted), "l"(target), "r"(v.x), "r"(v.y));
}
DEVICE void store_if(u32 wanted, float* target, float v) {
  asm volatile(IF_FIRST_OPERAND("st.global.f32 [%1], %2")::"r"(wanted), "l"(target), "f"(v));
}
DEVICE void store_if(u32 wanted, u32* target, u32 v) {
  asm volatile(IF_FIRST_OPERAND("st.global.u32 [%1], %2")::"r"(wanted), "l"(target), "r"(v));
}
