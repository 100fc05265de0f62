// d (64 by N, float32) = a (64 by 32, in registers) times b (N rows of 32 E4M3, in shared memory), plus d if
// `accumulate`. a is E4M3, unless the macro A_IS_E5M2 is set. One overload for each N, by the size of d.
#pragma once
#include "gpu/hopper.cuh"

#if A_IS_E5M2
#define A_TYPE "e5m2"
#else
#define A_TYPE "e4m3"
#endif

#define D4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define D8(i) D4(i), D4(i + 4)
#define D16(i) D8(i), D8(i + 8)
#define D32(i) D16(i), D16(i + 16)
#define R4 "%0, %1, %2, %3"
#define R8 R4 ", %4, %5, %6, %7"
#define R16 R8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define R32 R16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define R40 R32 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define R48 R40 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define R64 R48 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define R80 R64 ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79"

#define WGMMA_FP8(N, D, A_AND_B, FLAG, ...)                                                              \
  DEVICE void wgmma_fp8(float (&d)[N / 2], const u32 (&a)[4], u64 b, bool accumulate) {                  \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, " FLAG ", 0;\n"                                         \
                 "wgmma.mma_async.sync.aligned.m64n" #N "k32.f32." A_TYPE ".e4m3 "                       \
                 "{" D "}, " A_AND_B ", p, 1, 1; }"                                                      \
                 : __VA_ARGS__                                                                           \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"((int)accumulate));            \
  }

WGMMA_FP8(8, R4, "{%4, %5, %6, %7}, %8", "%9", D4(0))
WGMMA_FP8(16, R8, "{%8, %9, %10, %11}, %12", "%13", D8(0))
WGMMA_FP8(32, R16, "{%16, %17, %18, %19}, %20", "%21", D16(0))
WGMMA_FP8(64, R32, "{%32, %33, %34, %35}, %36", "%37", D32(0))
WGMMA_FP8(80, R40, "{%40, %41, %42, %43}, %44", "%45", D32(0), D8(32))
WGMMA_FP8(96, R48, "{%48, %49, %50, %51}, %52", "%53", D32(0), D16(32))
WGMMA_FP8(128, R64, "{%64, %65, %66, %67}, %68", "%69", D32(0), D32(32))
WGMMA_FP8(160, R80, "{%80, %81, %82, %83}, %84", "%85", D32(0), D32(32), D16(64))
