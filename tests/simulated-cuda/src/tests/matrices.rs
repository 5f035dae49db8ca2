use super::run;

/// What each thread of a warp leaves in `%r0` and `%r1`, as floats.
fn floats(body: &str) -> Vec<[f32; 2]> {
    let words = run(
        &format!("{body} st.global.v2.b32 [%own], {{%r0, %r1}};"),
        32,
    )
    .unwrap();
    let halves = |word: u64| [word as u32, (word >> 32) as u32].map(f32::from_bits);
    words.into_iter().map(halves).collect()
}

#[test]
fn a_conversion_to_tf32_rounds_ties_away_and_a_product_cuts_off_what_was_not_converted() {
    // 1 + 2^-11 lies halfway between two values of TF32.
    let body = "mov.b32 %r2, 0f3F801000; cvt.rna.tf32.f32 %r3, %r2;
        mma.sync.aligned.m16n8k4.row.col.f32.tf32.tf32.f32 {%r0, _, _, _}, {%r2, %r2}, {0f3F800000}, {0, 0, 0, 0};
        mma.sync.aligned.m16n8k4.row.col.f32.tf32.tf32.f32 {%r1, _, _, _}, {%r3, %r3}, {0f3F800000}, {0, 0, 0, 0};";
    assert_eq!(floats(body), [[4.0, 4.0 + 4.0 / 1024.0]; 32]);
}

#[test]
fn mma_has_the_manuals_layout() {
    // A[row][k] = 4 row + k, and B[k][column] = 4 column + k, since both are their thread's number.
    let body = "cvt.rn.f32.u32 %r2, %id;
        mma.sync.aligned.m16n8k4.row.col.f32.tf32.tf32.f32 {%r0, %r1, _, _}, {%r2, 0}, {%r2}, {0, 0f3F800000, 0, 0};";
    for (lane, found) in floats(body).into_iter().enumerate() {
        let sum = |column: usize| {
            (0..4)
                .map(|k| (lane / 4 * 4 + k) * (4 * column + k))
                .sum::<usize>() as f32
        };
        assert_eq!(found, [sum(lane % 4 * 2), sum(lane % 4 * 2 + 1) + 1.0]);
    }
}

#[test]
fn ldmatrix_gives_each_thread_two_neighbours_of_a_row_or_of_a_column() {
    // Shared memory holds the numbers from 0 in 16 bits each, and thread i names row i.
    let body = "mad.lo.u32 %r0, %id, 0x20002, 0x10000; mad.lo.u32 %r2, %id, 4, common; st.shared.u32 [%r2], %r0;
        mad.lo.u32 %r2, %id, 16, common;
        ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r0}, [%r2];
        ldmatrix.sync.aligned.m8n8.x1.trans.shared.b16 {%r1}, [%r2];";
    for (lane, found) in (0..).zip(floats(body)) {
        let (plain, transposed) = (2 * lane, lane % 4 * 16 + lane / 4);
        assert_eq!(
            found.map(f32::to_bits),
            [
                plain | (plain + 1) << 16,
                transposed | (transposed + 8) << 16
            ]
        );
    }
}

#[test]
fn a_matrix_instruction_needs_the_whole_warp_and_aligned_rows() {
    let load = |at: &str, stride: u32| {
        format!(
            "wmma.load.a.sync.aligned.row.m16n16k8.shared.tf32 {{%r0, %r1, %r2, %r3}}, [{at}], {stride};"
        )
    };
    for (body, expected) in [
        (
            format!("setp.lt.u32 %p0, %id, 31; @%p0 {}", load("common", 8)),
            "only part of a warp",
        ),
        (load("common+4", 8), "misaligned"),
        (load("common", 9), "misaligned"),
        (load("common", 8), "out of bounds of shared memory"),
    ] {
        let fault = run(&body, 32).unwrap_err();
        assert!(fault.contains(expected), "{fault}");
    }
}
