//! The examples that stand alone. `cluster` is tested with the other programs of several processes.

use super::programs::{Run, program};

fn last_number(name: &str) -> f32 {
    let run = Run::of(&mut program(name, ""));
    assert_eq!(run.code, Some(0), "{}", run.err);
    run.out.split_whitespace().last().unwrap().parse().unwrap()
}

#[test]
fn quickstart_tells_the_spirals_apart() {
    assert!(last_number("quickstart") > 0.95);
}

#[test]
fn autocast_continues_the_waves() {
    assert!(last_number("autocast") < 0.05);
}
