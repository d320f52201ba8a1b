struct Unmade;

#[dista::actor]
impl Unmade {
    fn read(&self) {}
}

struct Consumed;

#[dista::actor]
impl Consumed {
    fn new() -> Self {
        Self
    }

    fn finish(self) {}
}

struct Helped;

#[dista::actor]
impl Helped {
    fn new() -> Self {
        Self
    }

    fn helper() -> u8 {
        1
    }
}

struct Lender(String);

#[dista::actor]
impl Lender {
    fn new() -> Self {
        Self(String::new())
    }

    fn name(&self) -> &str {
        &self.0
    }
}

struct Generic<T>(T);

#[dista::actor]
impl<T> Generic<T> {}

struct Counter;

#[dista::actor]
impl Default for Counter {
    fn default() -> Self {
        Self
    }
}

impl Counter {
    #[dista::task]
    fn add(&mut self) {}
}

// Using what was refused adds no errors.
fn main() {
    let rt = dista::Runtime::start().unwrap();
    let lender = LenderHandle::new(&rt);
    rt.get(&lender.name(&rt)).unwrap();
}
