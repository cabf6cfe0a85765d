//! The shares of the cases that CI's emulators take.

use itertools::Itertools;

use crate::support::share::Share;

/// Each emulator's architecture and share.
fn emulators() -> Vec<(&'static str, Share)> {
    let rows = include_str!("../../.ci/shares").lines().filter(|line| !line.starts_with('#'));
    let read = |row: &'static str| {
        let (_step, arch, share) = row.split(' ').collect_tuple().unwrap();
        (arch, Share::parse(share).unwrap())
    };
    rows.map(read).collect()
}

fn taken(share: Share, len: usize) -> Vec<usize> {
    share.take((0..len).collect()).collect()
}

fn cover(shares: impl Iterator<Item = Share>, len: usize) -> bool {
    shares.flat_map(|share| taken(share, len)).sorted().dedup().eq(0..len)
}

#[test]
fn the_arm_emulators_alone_take_every_item() {
    let arm = emulators().into_iter().filter_map(|(arch, share)| (arch == "aarch64").then_some(share));
    for len in 0..200 {
        assert!(cover(arm.clone(), len), "{len} items");
    }
}

#[test]
fn emulators_take_different_items() {
    for ((arch, share), (other_arch, other)) in emulators().into_iter().tuple_combinations() {
        // Too short a list has fewer parts than there are emulators.
        for len in if arch == other_arch { 7 } else { 16 }..200 {
            assert_ne!(taken(share, len), taken(other, len), "{share:?} and {other:?}, of {len} items");
        }
    }
}

#[test]
fn shares_of_any_count_take_every_item_and_none_takes_too_few() {
    for (count, len) in itertools::iproduct!(1..=20, 0..50) {
        let shares = (0..count).map(|index| Share { index, count });
        assert!(cover(shares.clone(), len) && cover(shares.clone().map(|share| share.of_at_most(4)), len));
        assert!(shares.map(|share| taken(share, len).len()).all(|items| items >= len.min(Share::FEWEST_ITEMS)));
    }
}
