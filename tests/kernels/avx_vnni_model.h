// AVX-VNNI's two instructions as assembler macros in AVX2, for processors and emulators that lack them. Given to the
// build of plain AVX2, this takes it through the same code as the real variant.
#pragma once

#define VNNI(name) "model_" name

// An operand may be any register, so all three go to the stack, below the red zone. The flags are left alone.
__asm__(
    ".macro model_begin b, a, sum\n"
    "  lea -320(%rsp), %rsp\n"
    "  vmovdqu \\sum, (%rsp); vmovdqu \\a, 32(%rsp); vmovdqu \\b, 64(%rsp)\n"
    "  vmovdqu %ymm0, 96(%rsp); vmovdqu %ymm1, 128(%rsp)\n"
    ".endm\n"
    ".macro model_add_pairs\n"
    "  vpmaddwd %ymm1, %ymm0, %ymm0; vpaddd (%rsp), %ymm0, %ymm0; vmovdqu %ymm0, (%rsp)\n"
    ".endm\n"
    ".macro model_load\n"
    "  vmovdqu 32(%rsp), %ymm0; vmovdqu 64(%rsp), %ymm1\n"
    ".endm\n"
    ".macro model_end sum\n"
    "  vmovdqu 96(%rsp), %ymm0; vmovdqu 128(%rsp), %ymm1; vmovdqu (%rsp), \\sum\n"
    "  lea 320(%rsp), %rsp\n"
    ".endm\n"
    // Pairs of int16.
    ".macro model_vpdpwssd b, a, sum\n"
    "  model_begin \\b, \\a, \\sum; model_load; model_add_pairs; model_end \\sum\n"
    ".endm\n"
    // Quads of a's unsigned bytes and b's signed ones, which never saturate: the odd bytes, and then the even.
    ".macro model_add_high_bytes\n"
    "  vpsrlw $8, %ymm0, %ymm0; vpsraw $8, %ymm1, %ymm1; model_add_pairs\n"
    ".endm\n"
    ".macro model_vpdpbusd b, a, sum\n"
    "  model_begin \\b, \\a, \\sum; model_load; model_add_high_bytes\n"
    "  model_load; vpsllw $8, %ymm0, %ymm0; vpsllw $8, %ymm1, %ymm1; model_add_high_bytes\n"
    "  model_end \\sum\n"
    ".endm\n");
