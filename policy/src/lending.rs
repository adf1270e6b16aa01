//! How much memory goes with CPUs that are lent without a word on memory.

use intertie_protocol::{Amount, Guests, Pool, Terms};

/// Gives a figure to memory that is to be in proportion: the CPUs' part of the memory in the lender's pools that take
/// guests. A site without such a pool only passes jobs on, and the agreements further on limit their memory.
pub fn with_memory(lent: Amount, pools: &[Pool]) -> Amount {
    if lent.memory != Terms::MEMORY_IN_PROPORTION {
        return lent;
    }
    let sum =
        |pools: &mut dyn Iterator<Item = &Pool>| pools.fold(Amount::ZERO, |sum, pool| sum + pool.total());
    let open = sum(&mut pools.iter().filter(|pool| matches!(pool.guests, Guests::Welcome(_))));
    // Pools that take no guests now may do so later.
    let all = if open.cpus > 0 { open } else { sum(&mut pools.iter()) };
    let memory = match (lent.cpus, all.cpus) {
        (0, _) => 0,
        (u64::MAX, _) | (_, 0) => u64::MAX,
        (cpus, of) => {
            let bytes = (u128::from(all.memory) * u128::from(cpus)).div_ceil(of.into());
            bytes.next_multiple_of(1 << 20).try_into().unwrap_or(u64::MAX)
        }
    };
    Amount { memory, ..lent }
}
