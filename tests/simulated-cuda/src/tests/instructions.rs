use rustc_apfloat::Round;

use crate::isa::Format;

/// Each row is an instruction that writes `%h0`, `%r0`, `%d0` or `%p0`, and the bits that it gives.
fn check(rows: &[(&str, u64)]) {
    for (instruction, expected) in rows {
        let widen = match instruction.split_whitespace().nth(1) {
            Some("%h0,") => "cvt.u64.u16 %d0, %h0;",
            Some("%r0,") => "cvt.u64.u32 %d0, %r0;",
            Some("%p0,") => "selp.b64 %d0, 1, 0, %p0;",
            _ => "",
        };
        let body = format!("{instruction}; {widen} st.global.u64 [%own], %d0;");
        // A whole warp, and a part of one.
        for found in super::run(&body, 33).unwrap() {
            assert!(found == *expected, "{instruction} gives {found:#x}");
        }
    }
}

#[test]
fn halves_round_to_even_and_overflow_to_infinity() {
    check(&[
        // 2049 and 2051 are ties, and the next f32 above 2049 is not.
        ("cvt.rn.f16.f32 %h0, 0f45001000", 0x6800),
        ("cvt.rn.f16.f32 %h0, 0f45003000", 0x6802),
        ("cvt.rn.f16.f32 %h0, 0f45001001", 0x6801),
        // Through f32, this double would become a tie.
        ("cvt.rn.f16.f64 %h0, 0d40A0020000000001", 0x6801),
        // 65,520 is the first value to overflow.
        ("cvt.rn.f16.f32 %h0, 0f477FEFFF", 0x7bff),
        ("cvt.rn.f16.f32 %h0, 0f477FF000", 0x7c00),
        ("cvt.rn.f16.f32 %h0, 0fC77FF000", 0xfc00),
        ("cvt.rz.f16.f32 %h0, 0f7F000000", 0x7bff),
        ("cvt.rn.f16.f64 %h0, 0d7FE0000000000000", 0x7c00),
        // Half of the smallest subnormal, and a little more.
        ("cvt.rn.f16.f32 %h0, 0f33000000", 0),
        ("cvt.rn.f16.f32 %h0, 0f33000001", 1),
        ("cvt.rn.f16.f32 %h0, 0fFFC00000", 0x7fff),
        ("cvt.f32.f16 %r0, 0x8001", 0xb380_0000),
        ("cvt.rn.bf16.f32 %h0, 0f3F808000", 0x3f80),
        ("cvt.rn.bf16.f32 %h0, 0f3F818000", 0x3f82),
        ("cvt.rn.bf16.f32 %h0, 0f7F7FFFFF", 0x7f80),
        ("cvt.rn.bf16.f32 %h0, 0f7F800001", 0x7fff),
        ("cvt.rn.bf16x2.f32 %r0, 0f3F800000, 0f40000000", 0x3f80_4000),
        ("cvt.rn.f16x2.f32 %r0, 0f3F800000, 0f40000000", 0x3c00_4000),
        ("add.f16 %h0, 0x6800, 0x3c00", 0x6800),
        ("add.rn.f16x2 %r0, 0x7bff3c00, 0x4c003c00", 0x7c00_4000),
        ("mul.f16 %h0, 0x0400, 0x3800", 0x0200),
        ("mul.ftz.f16 %h0, 0x0400, 0x3800", 0),
        (
            "fma.rn.bf16x2 %r0, 0x40003f80, 0x40004000, 0x3f803f80",
            0x40a0_4040,
        ),
    ]);
}

#[test]
fn min_and_max_pass_over_one_nan_and_order_the_zeros() {
    check(&[
        ("min.f32 %r0, 0f7FC00000, 0f3F800000", 0x3f80_0000),
        ("max.f32 %r0, 0fBF800000, 0f7FC00000", 0xbf80_0000),
        ("max.f32 %r0, 0fFFC00000, 0f7FC00000", 0x7fff_ffff),
        ("max.NaN.f32 %r0, 0f3F800000, 0f7FC00000", 0x7fff_ffff),
        ("min.f32 %r0, 0f00000000, 0f80000000", 0x8000_0000),
        ("max.f32 %r0, 0f80000000, 0f00000000", 0),
        ("max.f16x2 %r0, 0x7e003c00, 0x40007e00", 0x4000_3c00),
        ("min.bf16 %h0, 0x7fc0, 0xff80", 0xff80),
        ("min.s32 %r0, -1, 1", 0xffff_ffff),
        ("min.u32 %r0, -1, 1", 1),
    ]);
}

#[test]
fn only_unordered_comparisons_hold_for_nan() {
    check(&[
        ("setp.ne.f32 %p0, 0f7FC00000, 0f3F800000", 0),
        ("setp.neu.f32 %p0, 0f7FC00000, 0f3F800000", 1),
        ("setp.ge.f32 %p0, 0f7FC00000, 0f7FC00000", 0),
        ("setp.ltu.f32 %p0, 0f40000000, 0f3F800000", 0),
        ("setp.nan.f16 %p0, 0x7e00, 0", 1),
        ("setp.num.f32 %p0, 0f7F800000, 0f00000000", 1),
        ("setp.eq.f32 %p0, 0f80000000, 0f00000000", 1),
        (
            "set.gt.f16x2.f16x2 %r0, 0x40000000, 0x3c003c00",
            0x3c00_0000,
        ),
        ("set.lt.u32.f32 %r0, 0f00000000, 0f3F800000", 0xffff_ffff),
        ("setp.lt.s16 %p0, 0x8000, 0", 1),
        ("setp.lo.u32 %p0, -1, 0", 0),
    ]);
}

#[test]
fn floats_follow_their_rounding_modes_and_flush_only_when_told() {
    check(&[
        // (1 + 2^-12)² − 1 keeps its last term only if it is fused.
        (
            "fma.rn.f32 %r0, 0f3F800800, 0f3F800800, 0fBF800000",
            0x3a00_0400,
        ),
        // The product is a tie, which a tiny third term breaks.
        (
            "fma.rn.f32 %r0, 0f3F800800, 0f3F800800, 0f00000001",
            0x3f80_1001,
        ),
        (
            "fma.rm.f32 %r0, 0f3F800000, 0f3F800000, 0f80000001",
            0x3f7f_ffff,
        ),
        ("add.rp.f32 %r0, 0f3F800000, 0f00000001", 0x3f80_0001),
        ("add.rz.f32 %r0, 0f7F7FFFFF, 0f7F7FFFFF", 0x7f7f_ffff),
        ("add.f32 %r0, 0f7F800000, 0fFF800000", 0x7fff_ffff),
        ("add.f32 %r0, 0f00000001, 0f00000001", 2),
        ("add.ftz.f32 %r0, 0f80000001, 0f80000001", 0x8000_0000),
        ("div.rn.f32 %r0, 0f3F800000, 0f40400000", 0x3eaa_aaab),
        ("div.approx.f32 %r0, 0f7F000000, 0f7F000000", 0),
        ("sqrt.rn.f32 %r0, 0fBF800000", 0x7fff_ffff),
        ("ex2.approx.ftz.f32 %r0, 0fC3020000", 0),
        ("cvt.sat.f32.f32 %r0, 0f7FC00000", 0),
        ("cvt.sat.f32.f32 %r0, 0f40000000", 0x3f80_0000),
        ("copysign.f32 %r0, 0f80000000, 0f40000000", 0xc000_0000),
    ]);
}

#[test]
fn conversions_to_integers_saturate() {
    check(&[
        ("cvt.rzi.s32.f32 %r0, 0f7F800000", 0x7fff_ffff),
        ("cvt.rzi.u32.f32 %r0, 0fBF800000", 0),
        ("cvt.rzi.s32.f32 %r0, 0f7FC00000", 0),
        ("cvt.rzi.s64.f32 %d0, 0f7FC00000", 1 << 63),
        ("cvt.rni.s32.f32 %r0, 0f40200000", 2),
        ("cvt.rmi.s32.f32 %r0, 0fBE800000", 0xffff_ffff),
        ("cvt.rpi.f32.f32 %r0, 0fBE800000", 0x8000_0000),
        ("cvt.rn.f32.u32 %r0, 16777217", 0x4b80_0000),
        ("cvt.rz.f32.u32 %r0, -1", 0x4f7f_ffff),
        ("cvt.rn.f32.s64 %r0, 0x4000004000000001", 0x5e80_0001),
        ("cvt.s32.s8 %r0, 0x180", 0xffff_ff80),
        ("cvt.sat.u8.s32 %h0, 300", 255),
    ]);
}

#[test]
fn integers_wrap_and_shifts_clamp() {
    check(&[
        ("mul.hi.u32 %r0, -1, -1", 0xffff_fffe),
        ("mul.hi.s32 %r0, -1, 1", 0xffff_ffff),
        ("mul.hi.u64 %d0, -1, 4", 3),
        ("mul.wide.s32 %d0, -2, 3", -6i64 as u64),
        ("mad.lo.s32 %r0, 0x10000, 0x10000, 5", 5),
        (
            "mad.lo.cc.u32 %r0, -1, -1, -1; madc.hi.u32 %r0, -1, -1, 0",
            0xffff_ffff,
        ),
        (
            "add.cc.u32 %r0, -1, 1; addc.u32 %r0, 1, 2; addc.u32 %r0, %r0, 0",
            5,
        ),
        ("sub.cc.u64 %d0, 0, 1; subc.u64 %d0, 5, 2", 2),
        ("div.s32 %r0, -7, 2", -3i32 as u32 as u64),
        ("rem.s32 %r0, -7, 2", 0xffff_ffff),
        ("abs.s32 %r0, 0x80000000", 0x8000_0000),
        ("shl.b32 %r0, 1, 32", 0),
        ("shr.u32 %r0, -1, 33", 0),
        ("shr.s32 %r0, 0x80000000, 99", 0xffff_ffff),
        ("shf.l.wrap.b32 %r0, 0x80000000, 1, 33", 3),
        ("shf.r.clamp.b32 %r0, 1, 2, 33", 2),
        ("bfe.u32 %r0, 0xabcd, 4, 8", 0xbc),
        ("bfe.s32 %r0, 0xabcd, 4, 8", 0xffff_ffbc),
        ("bfi.b32 %r0, 0xf1, 0xabcd, 4, 4", 0xab1d),
        ("prmt.b32 %r0, 0x03820100, 0x07060504, 0x7a40", 0x07ff_0400),
        ("lop3.b32 %r0, 0xf0, 0xcc, 0xaa, 0x96", 0x96),
        ("clz.b32 %r0, 0", 32),
        ("bfind.u32 %r0, 0", 0xffff_ffff),
        ("popc.b32 %r0, -1", 32),
        ("brev.b32 %r0, 1", 0x8000_0000),
        ("mov.b32 %r0, {0x1234, -1}", 0xffff_1234),
    ]);
}

#[test]
fn the_quick_fused_multiply_add_agrees_with_one_in_software() {
    let mut state = 7u64;
    let mut random = || {
        state = state
            .wrapping_mul(6_364_136_223_846_793_005)
            .wrapping_add(1);
        state >> 32
    };
    for format in [Format::F16, Format::Bf16, Format::F32] {
        for round in 0..100_000 {
            // Short mantissas make ties common.
            let kept = if round % 2 == 0 { !0 } else { 0xffff_f8f0 };
            let operands = [(); 3].map(|()| format.value(random() & kept));
            let expected = format.exactly("fma", operands, Round::NearestTiesToEven);
            assert_eq!(format.fused(operands), expected, "{format:?} {operands:?}");
        }
    }
}
