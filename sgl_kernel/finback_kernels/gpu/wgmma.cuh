// d (64 by N, float32) = a (64 rows of 32 bytes, in registers) times b (N such rows, in shared memory), plus d if
// `accumulate`. Both are E4M3, unless the macro A_IS_E5M2 or BOTH_ARE_FP16 is set. One overload for each N, by the size
// of d.
#pragma once
#include "gpu/hopper.cuh"

#if BOTH_ARE_FP16
#define K_AND_TYPES "k16.f32.f16.f16"
#define MODIFIERS "1, 1, 0"
#elif A_IS_E5M2
#define K_AND_TYPES "k32.f32.e5m2.e4m3"
#define MODIFIERS "1, 1"
#else
#define K_AND_TYPES "k32.f32.e4m3.e4m3"
#define MODIFIERS "1, 1"
#endif

#define D4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define D8(i) D4(i), D4(i + 4)
#define D16(i) D8(i), D8(i + 8)
#define D32(i) D16(i), D16(i + 16)
#define D64(i) D32(i), D32(i + 32)
#define R4 "%0, %1, %2, %3"
#define R8 R4 ", %4, %5, %6, %7"
#define R16 R8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define R24 R16 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define R32 R24 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define R40 R32 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define R48 R40 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define R56 R48 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define R64 R56 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define R72 R64 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define R80 R72 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define R88 R80 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define R96 R88 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define R104 R96 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define R112 R104 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define R120 R112 ", %112, %113, %114, %115, %116, %117, %118, %119"
#define R128 R120 ", %120, %121, %122, %123, %124, %125, %126, %127"

#define WGMMA(N, D, A_AND_B, FLAG, ...)                                                       \
  DEVICE void wgmma(float (&d)[N / 2], const u32 (&a)[4], u64 b, bool accumulate) {           \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, " FLAG ", 0;\n"                              \
                 "wgmma.mma_async.sync.aligned.m64n" #N K_AND_TYPES                           \
                 " {" D "}, " A_AND_B ", p, " MODIFIERS "; }"                                 \
                 : __VA_ARGS__                                                                \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"((int)accumulate)); \
  }

WGMMA(8, R4, "{%4, %5, %6, %7}, %8", "%9", D4(0))
WGMMA(16, R8, "{%8, %9, %10, %11}, %12", "%13", D8(0))
WGMMA(32, R16, "{%16, %17, %18, %19}, %20", "%21", D16(0))
WGMMA(48, R24, "{%24, %25, %26, %27}, %28", "%29", D16(0), D8(16))
WGMMA(64, R32, "{%32, %33, %34, %35}, %36", "%37", D32(0))
WGMMA(80, R40, "{%40, %41, %42, %43}, %44", "%45", D32(0), D8(32))
WGMMA(96, R48, "{%48, %49, %50, %51}, %52", "%53", D32(0), D16(32))
WGMMA(112, R56, "{%56, %57, %58, %59}, %60", "%61", D32(0), D16(32), D8(48))
WGMMA(128, R64, "{%64, %65, %66, %67}, %68", "%69", D64(0))
WGMMA(144, R72, "{%72, %73, %74, %75}, %76", "%77", D64(0), D8(64))
WGMMA(160, R80, "{%80, %81, %82, %83}, %84", "%85", D64(0), D16(64))
WGMMA(176, R88, "{%88, %89, %90, %91}, %92", "%93", D64(0), D16(64), D8(80))
WGMMA(192, R96, "{%96, %97, %98, %99}, %100", "%101", D64(0), D32(64))
WGMMA(208, R104, "{%104, %105, %106, %107}, %108", "%109", D64(0), D32(64), D8(96))
WGMMA(224, R112, "{%112, %113, %114, %115}, %116", "%117", D64(0), D32(64), D16(96))
WGMMA(240, R120, "{%120, %121, %122, %123}, %124", "%125", D64(0), D32(64), D16(96), D8(112))
WGMMA(256, R128, "{%128, %129, %130, %131}, %132", "%133", D64(0), D64(64))
