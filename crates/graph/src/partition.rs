//! Which of a model's nodes run together.

/// Groups the nodes that we take into as few programs as the host's own nodes between them allow.
///
/// Nodes are numbered so that each comes after its `sources`, and so are the islands and their members. No path leaves
/// an island and comes back to it. A node goes to the latest island that it can. So the host's work on masks and shapes
/// comes first, and does not cut each layer's attention off from its projections.
pub fn islands(sources: &[Vec<usize>], is_taken: &[bool]) -> Vec<Vec<usize>> {
    // The most changes of side on any path from each node to an output. Ours are odd.
    let mut changes = Vec::from_iter(is_taken.iter().map(|&is_taken| usize::from(is_taken)));
    for node in (0..sources.len()).rev() {
        for &source in &sources[node] {
            changes[source] = changes[source].max(changes[node] + usize::from(is_taken[source] != is_taken[node]));
        }
    }
    let mut islands = vec![Vec::new(); changes.iter().max().map_or(0, |most| most + 1)];
    (0..sources.len()).filter(|&node| is_taken[node]).for_each(|node| islands[changes[node]].push(node));
    islands.into_iter().rev().filter(|island| !island.is_empty()).collect()
}

#[test]
fn only_a_path_through_the_host_parts_two_nodes() {
    let sources = [vec![], vec![], vec![0], vec![1, 2], vec![3], vec![3, 4]];
    assert_eq!(islands(&sources, &[true, true, false, true, false, true]), [vec![0], vec![1, 3], vec![5]]);
}
