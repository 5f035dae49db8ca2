use super::run;

/// What each thread leaves in `%r0`.
fn results(body: &str, threads: u32) -> Vec<u64> {
    let body = format!("{body} cvt.u64.u32 %d0, %r0; st.global.u64 [%own], %d0;");
    run(&body, threads).unwrap()
}

#[test]
fn shuffles_stay_in_their_segment_and_a_missing_thread_gives_poison() {
    let shuffled = |mode: &str, by_and_bounds: &str, threads| {
        let body = format!("shfl.sync.{mode}.b32 %r0|%p0, %id, {by_and_bounds}, -1;");
        results(&body, threads)
    };
    assert_eq!(shuffled("bfly", "1, 31", 4), [1, 0, 3, 2]);
    assert_eq!(shuffled("up", "2, 0", 4), [0, 1, 0, 1]);
    assert_eq!(shuffled("down", "1, 0x1c1f", 8), [1, 2, 3, 3, 5, 6, 7, 7]);
    assert_eq!(shuffled("idx", "2, 0x1c1f", 8), [2, 2, 2, 2, 6, 6, 6, 6]);
    assert_eq!(shuffled("down", "1, 31", 2), [1, 0xffff_ffff]);
    let vote = "setp.gt.u32 %p0, %id, 0; vote.sync.ballot.b32 %r0, %p0, -1;";
    assert_eq!(results(vote, 3), [6; 3]);
}

#[test]
fn threads_meet_again_after_a_branch_that_lies_behind_their_meeting_point() {
    let body = "setp.eq.u32 %p0, %id, 1;
        @%p0 bra FAR;
        JOIN: activemask.b32 %r0;
        bra.uni END;
        FAR: add.u32 %r1, %id, 1;
        bra.uni JOIN;
        END:";
    assert_eq!(results(body, 4), [15; 4]);
}

#[test]
fn threads_start_each_round_of_a_loop_together_and_leave_it_together() {
    // Each makes 1 + id rounds, counts its company in each, and goes round early if it is odd.
    let body = "mov.u32 %r0, 0; mov.u32 %r1, 0;
        LOOP: activemask.b32 %r2; popc.b32 %r2, %r2; add.u32 %r0, %r0, %r2;
        add.u32 %r1, %r1, 1; setp.gt.u32 %p0, %r1, %id;
        @%p0 bra END;
        and.b32 %r3, %id, 1; setp.eq.u32 %p1, %r3, 1;
        @%p1 bra LOOP;
        add.u32 %r3, %r3, 1;
        bra.uni LOOP;
        END: activemask.b32 %r2; mad.lo.u32 %r0, %r2, 100, %r0;";
    assert_eq!(results(body, 4), [1504, 1507, 1509, 1510]);
}

#[test]
fn a_barrier_lets_warps_exchange_values_and_without_it_they_read_poison() {
    let exchange = |barrier: &str| {
        let body = format!(
            "mov.u32 %r1, common; mad.lo.u32 %r2, %id, 4, %r1; st.shared.u32 [%r2], %id;
            {barrier}
            xor.b32 %r2, %id, 32; mad.lo.u32 %r2, %r2, 4, %r1; ld.shared.u32 %r0, [%r2];"
        );
        let found = results(&body, 64);
        [found[1], found[33]]
    };
    assert_eq!(exchange("bar.sync 0;"), [33, 1]);
    let apart = "setp.lt.u32 %p0, %id, 32; @%p0 bar.sync 0; @!%p0 bar.sync 0;";
    assert_eq!(exchange(apart), [33, 1]);
    assert_eq!(exchange(""), [0xffff_ffff, 1]);
}

#[test]
fn a_warp_waits_for_the_copies_of_a_later_one_and_a_wait_without_end_is_a_fault() {
    // Each thread stages 2 of the 4 bytes that it has written, and reads those of a thread in the other warp.
    let staged = |arrivals: u32| {
        format!(
            "setp.eq.u32 %p0, %id, 0; @%p0 mbarrier.init.shared.b64 [common], {arrivals}; bar.sync 0;
            or.b32 %r0, %id, 0x70000; st.global.u32 [%own], %r0;
            mov.u32 %r1, common; mad.lo.u32 %r2, %id, 4, %r1;
            cp.async.ca.shared::cta.global [%r2+8], [%own], 4, 2;
            cp.async.mbarrier.arrive.shared::cta.b64 [common];
            mbarrier.arrive.shared.b64 %d1, [common];
            SPIN: mbarrier.test_wait.shared.b64 %p1, [common], %d1; @!%p1 bra SPIN;
            xor.b32 %r2, %id, 32; mad.lo.u32 %r2, %r2, 4, %r1; ld.shared.u32 %r0, [%r2+8];"
        )
    };
    let expected: Vec<_> = (0..64).map(|id| id ^ 32).collect();
    assert_eq!(results(&staged(64), 64), expected);
    let fault = run(&staged(65), 64).unwrap_err();
    assert!(fault.contains("a wait never ends"), "{fault}");
}

#[test]
fn each_thread_has_its_own_local_memory_and_its_own_turn_at_an_atomic() {
    let local = ".local .align 4 .b8 depot[8]; mov.u64 %d1, depot; cvta.local.u64 %d2, %d1;
        st.u32 [%d2+4], %id; ld.local.u32 %r0, [%d1+4];";
    assert_eq!(results(local, 40), (0..40).collect::<Vec<_>>());
    // Poison is -1.
    let turns = results(
        "atom.shared.add.u32 %r0, [common], 1; add.u32 %r0, %r0, 1;",
        40,
    );
    assert_eq!(turns, (0..40).collect::<Vec<_>>());
}
