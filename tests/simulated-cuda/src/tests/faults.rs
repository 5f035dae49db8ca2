use super::{launch, run};
use crate::machine::{Launch, Machine};

#[test]
fn each_mistake_of_a_kernel_is_a_fault_that_names_it_and_its_line() {
    let partial = "only 40 of 64 threads reach a barrier";
    for (body, expected) in [
        (
            "ld.global.u64 %d0, [%own+8];",
            "out of bounds of an allocation",
        ),
        (
            "st.global.u32 [%out+-4], 0;",
            "out of bounds of every allocation",
        ),
        ("ld.global.v2.u64 {%d0, %d1}, [%own];", "misaligned"),
        (
            "ld.shared.u32 %r0, [common+512];",
            "out of bounds of shared memory",
        ),
        (
            "ld.param.u32 %r0, [buffer+8];",
            "out of bounds of the parameters",
        ),
        ("setp.lt.u32 %p0, %id, 40; @%p0 bar.sync 0;", partial),
        ("setp.ge.u32 %p0, %id, 40; @%p0 ret; bar.sync 0;", partial),
        (
            "setp.lt.u32 %p0, %id, 40; @%p0 bar.sync 0; @!%p0 bar.sync 0;",
            partial,
        ),
        (
            "shfl.sync.idx.b32 %r0, %id, 0, 31, 1;",
            "lane 1 is not in its own mask",
        ),
        ("trap;", "traps"),
        (
            "sad.u32 %r0, %r1, %r2, %r3;",
            "does not know this instruction",
        ),
        ("add.sat.s32 %r0, %r1, %r2;", "with `.sat`"),
        ("add.u32 %r0, %r1;", "with these operands"),
        ("mov.u32 %r0, %clock;", "does not know `%clock`"),
    ] {
        let fault = run(body, 64).unwrap_err();
        assert!(fault.contains(expected) && fault.ends_with(body), "{fault}");
    }
}

#[test]
fn memory_is_poison_when_fresh_and_a_fault_when_freed_or_on_another_device() {
    assert_eq!(run("", 1).unwrap(), [u64::MAX]);
    let mut machine = Machine::default();
    let [freed, foreign] = [0, 1].map(|device| machine.heap.allocate(device, 8));
    machine.heap.free(freed).unwrap();
    assert!(machine.heap.free(freed).is_err());
    for (buffer, expected) in [(freed, "has been freed"), (foreign, "is on device 1")] {
        let store = launch("st.global.u32 [%out], 0;", 1, buffer).unwrap();
        assert!(store.run(&mut machine).unwrap_err().contains(expected));
    }
}

#[test]
fn a_launch_past_any_limit_is_a_fault() {
    let check = |grid, block, shared| {
        let launch = Launch {
            grid,
            block,
            shared,
            ..launch("", 1, 0).unwrap()
        };
        launch.check(100).is_ok()
    };
    assert!(check([70_000, 65_535, 1], [16, 1, 64], 100));
    assert!(!check([1, 65_536, 1], [1; 3], 0));
    assert!(!check([0, 1, 1], [1; 3], 0));
    assert!(!check([1; 3], [1, 1, 65], 0));
    assert!(!check([1; 3], [33, 32, 1], 0));
    assert!(!check([1; 3], [1; 3], 101));
}

#[test]
fn traffic_counts_each_sector_once_per_block_and_direction() {
    let mut machine = Machine::default();
    machine.traffic = Some(Default::default());
    let buffer = machine.heap.allocate(0, 512);
    let body = "ld.global.u32 %r0, [%own]; ld.global.u32 %r1, [%own+4]; st.global.u8 [%out], 0;";
    let mut twice = launch(body, 64, buffer).unwrap();
    twice.grid = [2, 1, 1];
    twice.run(&mut machine).unwrap();
    assert_eq!(machine.traffic.unwrap().bytes, 2 * (512 + 32));
}
