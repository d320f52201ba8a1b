//! Squares a thousand numbers in parallel, and adds them up in one more task.

#[dista::task]
fn square(x: i64) -> i64 {
    x * x
}

#[dista::task]
fn total(xs: Vec<i64>) -> i64 {
    xs.iter().sum()
}

fn main() -> dista::Result<()> {
    let rt = dista::Runtime::start()?;
    let squares: Vec<_> = (0..1000).map(|x| square::remote(&rt, x)).collect();
    println!("total {}", rt.get(&total::remote(&rt, &squares))?);
    Ok(())
}
