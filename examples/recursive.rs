//! Divide and conquer with nested tasks: in how many ways can ten queens share a board in peace?
//!
//! A task that waits for its children gives its slot back, so this finishes even on one worker.

use dista::{Client, Result, Runtime};

const SIZE: usize = 10;
/// Below this row a search is too small to be worth a task for each branch.
const SPLIT_ROWS: usize = 2;

/// `queens` has the column of the queen in each row so far.
#[dista::task]
fn solutions(client: &Client, queens: Vec<usize>) -> Result<u64> {
    if queens.len() >= SPLIT_ROWS {
        return Ok(search(&queens));
    }
    let branches: Vec<_> = moves(&queens)
        .map(|next| solutions::remote(client, next))
        .collect();
    Ok(client.get_all(&branches)?.iter().sum())
}

fn search(queens: &[usize]) -> u64 {
    if queens.len() == SIZE {
        1
    } else {
        moves(queens).map(|next| search(&next)).sum()
    }
}

/// Every board with one more queen, whom no other attacks.
fn moves(queens: &[usize]) -> impl Iterator<Item = Vec<usize>> {
    let is_safe = move |&column: &usize| {
        let mut above = queens.iter().rev().zip(1..);
        above.all(|(&queen, distance)| queen != column && queen.abs_diff(column) != distance)
    };
    (0..SIZE)
        .filter(is_safe)
        .map(move |column| [queens, &[column]].concat())
}

fn main() -> Result<()> {
    let rt = Runtime::start()?;
    let empty_board: Vec<usize> = Vec::new();
    println!(
        "{} solutions",
        rt.get(&solutions::remote(&rt, empty_board))?
    );
    Ok(())
}
