//! Instructions across the threads of a warp.

use super::{Action, Decoder, unknown};
use crate::Result;
use crate::machine::{Mask, Warp, lanes};
use crate::ptx::Register;

pub fn decode(it: &mut Decoder) -> Result<Action> {
    match (it.name, it.flag("sync")) {
        ("trap", false) => Ok(Box::new(|_, _| Err("the kernel traps".into()))),
        // A warp's threads run together wherever they can.
        ("bar", true) if it.flag("warp") => Ok(Box::new(|_, _| Ok(()))),
        ("activemask", false) => {
            let ([result], []) = it.registers()?;
            Ok(Box::new(move |warp, mask| {
                lanes(mask).for_each(|lane| warp.registers[result][lane] = mask.into());
                Ok(())
            }))
        }
        ("vote", true) => vote(it),
        ("shfl", true) => shuffle(it),
        _ => unknown(),
    }
}

/// The threads that take part with `lane`.
fn members(warp: &Warp, named: Register, lane: usize, active: Mask) -> Result<Mask> {
    match warp.registers[named][lane] as Mask {
        named if named >> lane & 1 == 1 => Ok(named & active),
        named => Err(format!("lane {lane} is not in its own mask {named:#x}")),
    }
}

fn vote(it: &mut Decoder) -> Result<Action> {
    let decide: fn(Mask, Mask) -> Mask = match it.choice(&["all", "any", "ballot"]) {
        Some("all") => |yes, voters| (yes == voters).into(),
        Some("any") => |yes, _| (yes != 0).into(),
        Some(_) => |yes, _| yes,
        None => return unknown(),
    };
    let ([result], [predicate, named]) = it.registers()?;
    Ok(Box::new(move |warp, mask| {
        let yes = warp.holds(predicate);
        for lane in lanes(mask) {
            let voters = members(warp, named, lane, mask)?;
            warp.registers[result][lane] = decide(yes & voters, voters).into();
        }
        Ok(())
    }))
}

fn shuffle(it: &mut Decoder) -> Result<Action> {
    let mode = it.choice(&["up", "down", "bfly", "idx"]);
    let pick: fn(i64, i64, i64) -> i64 = match mode {
        Some("up") => |lane, by, _| lane - by,
        Some("down") => |lane, by, _| lane + by,
        Some("bfly") => |lane, by, _| lane ^ by,
        Some(_) => |lane, index, segment| lane & segment | index & !segment,
        None => return unknown(),
    };
    let upwards = mode == Some("up");
    let (result, found, [value, by, bounds, named]) = match it.registers() {
        Ok(([result, found], inputs)) => (result, Some(found), inputs),
        Err(_) => it
            .registers()
            .map(|([only], inputs)| (only, None, inputs))?,
    };
    Ok(Box::new(move |warp, mask| {
        let values = warp.registers[value];
        for lane in lanes(mask) {
            let members = members(warp, named, lane, mask)?;
            let [by, bounds] = [by, bounds].map(|it| warp.registers[it][lane] as i64);
            let (own, segment) = (lane as i64, bounds >> 8 & 31);
            let limit = own & segment | bounds & 31 & !segment;
            let source = pick(own, by & 31, segment);
            let valid = if upwards {
                source >= limit
            } else {
                source <= limit
            };
            let source = if valid { source as usize } else { lane };
            // The value of a thread that takes no part is undefined, so it is poison.
            warp.registers[result][lane] = match members >> source & 1 {
                1 => values[source],
                _ => u64::MAX,
            };
            if let Some(found) = found {
                warp.registers[found][lane] = valid.into();
            }
        }
        Ok(())
    }))
}
