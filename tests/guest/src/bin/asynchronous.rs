//! Calls dista from tokio's blocking threads.

use std::sync::Arc;

use anyhow::Result;
use guest::sum_below;
use tokio::task::{spawn_blocking, JoinSet};

#[tokio::main]
async fn main() -> Result<()> {
    let rt = Arc::new(spawn_blocking(dista::Runtime::start).await??);
    let mut sums = JoinSet::new();
    for end in 0..32 {
        let rt = Arc::clone(&rt);
        sums.spawn_blocking(move || rt.get(&sum_below::remote(&rt, end)));
    }
    println!(
        "total {}",
        sums.join_all()
            .await
            .into_iter()
            .sum::<dista::Result<u64>>()?
    );
    Ok(())
}
