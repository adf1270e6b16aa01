//! Choosing whom to preempt.

/// Beyond the newest so many, candidates are not looked at.
const MOST_CANDIDATES: usize = 256;

/// The fewest of `candidates` that are `enough`, and of equal choices the newest. They come newest first, each with
/// its size. For more than one, the largest are taken and those not needed given back, which may miss a smaller set.
pub fn fewest<T: Copy>(candidates: &[(T, u64)], mut enough: impl FnMut(&[T]) -> bool) -> Option<Vec<T>> {
    let mut candidates = candidates[..candidates.len().min(MOST_CANDIDATES)].to_vec();
    let all = |candidates: &[(T, u64)]| candidates.iter().map(|candidate| candidate.0).collect::<Vec<_>>();
    if !enough(&all(&candidates)) {
        return None;
    }
    if let Some((one, _)) = candidates.iter().find(|(one, _)| enough(&[*one])) {
        return Some(vec![*one]);
    }
    candidates.sort_by_key(|(_, size)| std::cmp::Reverse(*size));
    let mut chosen = all(&candidates);
    let count = (2..chosen.len()).find(|count| enough(&chosen[..*count])).unwrap_or(chosen.len());
    chosen.truncate(count);
    for index in (0..count).rev() {
        let spared = chosen.remove(index);
        if !enough(&chosen) {
            chosen.insert(index, spared);
        }
    }
    Some(chosen)
}
