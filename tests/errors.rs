//! What `get` says when a call has gone wrong.

mod common;

use std::error::Error as _;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::{fmt, fs, io, iter, thread};

use anyhow::Context;
use common::{Cluster, assert_fails, local};
use dista::{Client, Error, ErrorKind, Result, Runtime};

#[dista::task]
fn double(x: u32) -> u32 {
    2 * x
}

#[dista::task]
fn total(xs: Vec<u32>) -> u32 {
    xs.iter().sum()
}

#[dista::task]
fn refuse(why: String) -> Result<u32, String> {
    Err(why)
}

#[dista::task]
fn pid() -> u32 {
    std::process::id()
}

#[track_caller]
fn assert_says<T: fmt::Debug>(result: Result<T>, text: &str) {
    let error = result.unwrap_err();
    assert_eq!((error.kind(), &*error.to_string()), (ErrorKind::Task, text));
}

#[dista::task]
fn parse(text: String) -> anyhow::Result<u32> {
    text.parse().context("bad count").context("bad file")
}

#[dista::task]
fn read() -> io::Result<String> {
    fs::read_to_string("")
}

#[derive(Debug)]
struct Layer(io::Error);

impl fmt::Display for Layer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("outer")
    }
}

impl std::error::Error for Layer {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(&self.0)
    }
}

#[dista::task]
fn layered() -> Result<(), Layer> {
    Err(Layer(io::Error::other("inner")))
}

#[dista::task]
fn boxed() -> Result<(), Box<dyn std::error::Error>> {
    Ok(layered()?)
}

#[dista::task]
fn boxed_for_threads() -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
    Ok(layered()?)
}

#[dista::task]
fn coded() -> Result<(), u16> {
    Err(404)
}

#[dista::task]
fn literal() -> Result<(), &'static str> {
    Err("no")
}

#[test]
fn an_error_of_any_type_comes_back_with_the_task_and_its_causes() {
    let rt = local(1);
    assert_eq!(rt.get(&parse::remote(&rt, "12")), Ok(12));
    let causes = "errors::parse: bad file: bad count: invalid digit found in string";
    assert_says(rt.get(&parse::remote(&rt, "x")), causes);
    assert_says(
        rt.get(&read::remote(&rt)),
        &format!("errors::read: {}", read().unwrap_err()),
    );
    assert_says(
        rt.get(&layered::remote(&rt)),
        "errors::layered: outer: inner",
    );
    assert_says(rt.get(&boxed::remote(&rt)), "errors::boxed: outer: inner");
    assert_says(
        rt.get(&boxed_for_threads::remote(&rt)),
        "errors::boxed_for_threads: outer: inner",
    );
    assert_says(rt.get(&refuse::remote(&rt, "why")), "errors::refuse: why");
    assert_says(rt.get(&coded::remote(&rt)), "errors::coded: 404");
    assert_says(rt.get(&literal::remote(&rt)), "errors::literal: no");
}

#[test]
fn a_huge_error_is_cut_short() {
    let rt = local(1);
    let text = rt
        .get(&refuse::remote(&rt, "é".repeat(1 << 20)))
        .unwrap_err()
        .to_string();
    assert!(text.len() < 100_000 && text.ends_with("éé…"));
}

const EXPLOSION_LINE: u32 = line!() + 4;

#[dista::task]
fn explode(x: u32) -> u32 {
    panic!("bad number {x}")
}

#[test]
fn a_panic_comes_back_with_its_place_and_the_worker_goes_on() {
    let rt = local(1);
    let before = rt.get(&pid::remote(&rt));
    let text = format!(
        "explode: panicked at {}:{EXPLOSION_LINE}:5: bad number 7",
        file!()
    );
    assert_fails(rt.get(&explode::remote(&rt, 7)), ErrorKind::Panicked, &text);
    assert_eq!(rt.get(&pid::remote(&rt)), before);
    let stats = rt.stats().unwrap();
    assert_eq!(
        (stats.tasks_done, stats.tasks_failed, stats.tasks_retried),
        (2, 1, 0)
    );
}

#[dista::task]
fn catch_own_panic() -> bool {
    std::panic::catch_unwind(|| explode(0)).is_err()
}

#[dista::task]
fn pass_on_a_panic() {
    std::panic::resume_unwind(thread::spawn(|| panic!("in a thread")).join().unwrap_err())
}

#[test]
fn a_panic_is_never_given_the_place_of_an_earlier_task() {
    let rt = local(1);
    assert_eq!(rt.get(&catch_own_panic::remote(&rt)), Ok(true));
    let result = rt.get(&pass_on_a_panic::remote(&rt));
    assert_fails(result, ErrorKind::Panicked, "panicked: in a thread");
}

#[dista::task]
fn relay(client: &Client) -> Result<u32> {
    Ok(client.get(&explode::remote(client, 1))? + 1)
}

#[dista::task]
fn relay_with_context(client: &Client) -> anyhow::Result<u32> {
    client.get(&explode::remote(client, 1)).context("step one")
}

#[dista::task]
fn relay_boxed(client: &Client) -> Result<u32, Box<dyn std::error::Error>> {
    Ok(relay(client)?)
}

#[dista::task]
fn relay_as_io(client: &Client) -> io::Result<u32> {
    relay(client).map_err(io::Error::other)
}

#[test]
fn our_error_keeps_its_kind_when_it_is_passed_up() {
    let rt = local(1);
    for (result, text) in [
        (
            relay::remote(&rt),
            "errors::relay: errors::explode: panicked",
        ),
        (
            relay_with_context::remote(&rt),
            "step one: errors::explode: panicked",
        ),
        (relay_boxed::remote(&rt), "errors::explode: panicked"),
        (relay_as_io::remote(&rt), "errors::explode: panicked"),
    ] {
        assert_fails(rt.get(&result), ErrorKind::Panicked, text);
    }
}

/// Forwards both its text and its source, as `#[error(transparent)]` does.
#[derive(Debug)]
struct Transparent(Error);

impl fmt::Display for Transparent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl std::error::Error for Transparent {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.0.source()
    }
}

#[dista::task]
fn pass_up(client: &Client, depth: u32) -> anyhow::Result<u32> {
    let Some(depth) = depth.checked_sub(1) else {
        return parse("x".into());
    };
    let result = client.get(&pass_up::remote(client, depth));
    match depth {
        0 => Ok(result?),
        1 => Ok(result.map_err(io::Error::other)?),
        2 => Ok(result.map_err(Transparent)?),
        _ => result.context("last step"),
    }
}

#[test]
fn an_error_that_is_passed_up_names_each_cause_once() {
    let rt = local(1);
    let task = "errors::pass_up: ";
    let causes = "bad file: bad count: invalid digit found in string";
    assert_says(
        rt.get(&pass_up::remote(&rt, 4)),
        &format!("{task}last step: {}{causes}", task.repeat(4)),
    );
}

fn sources(error: &Error) -> Vec<String> {
    iter::successors(error.source(), |&cause| cause.source())
        .map(ToString::to_string)
        .collect()
}

#[test]
fn sources_cross_processes() {
    let rt = local(1);
    let causes = ["bad count", "invalid digit found in string"];
    let parsed = parse::remote(&rt, "x");
    let error = rt.get(&parsed).unwrap_err();
    assert_eq!(sources(&error), causes);

    let dependant = rt.get(&double::remote(&rt, &parsed)).unwrap_err();
    assert_eq!(
        sources(&dependant),
        [&error.to_string(), causes[0], causes[1]]
    );

    let passed_up = rt.get(&pass_up::remote(&rt, 3)).unwrap_err();
    assert_eq!(sources(&passed_up), causes);

    let plain = rt.get(&refuse::remote(&rt, "why")).unwrap_err();
    assert!(plain.source().is_none());
}

#[test]
fn an_io_error_is_the_source_and_does_not_count_in_equality() {
    let error = Error::from(io::Error::new(io::ErrorKind::NotFound, "gone"));
    let source = error.source().unwrap().downcast_ref::<io::Error>();
    assert_eq!(source.unwrap().kind(), io::ErrorKind::NotFound);
    assert_eq!(error.to_string(), "gone");

    let copy: Error = serde_json::from_str(&serde_json::to_string(&error).unwrap()).unwrap();
    assert!(copy.source().is_none());
    assert_eq!(copy, error);
    assert_ne!(copy, Error::from(io::Error::other("here")));
}

/// Users' checkpoints hold errors in this shape.
#[test]
fn the_serde_shape_of_an_error_is_fixed() {
    const JSON: &str =
        r#"{"kind":"Task","task":"errors::refuse","dependant":"errors::double","message":"why"}"#;
    const POSTCARD: &[u8] = b"\0\x01\x0eerrors::refuse\x01\x0eerrors::double\x03why";
    let rt = local(1);
    let dependant = double::remote(&rt, refuse::remote(&rt, "why"));
    let error = rt.get(&dependant).unwrap_err();
    assert_eq!(serde_json::to_string(&error).unwrap(), JSON);
    assert_eq!(postcard::to_stdvec(&error).unwrap(), POSTCARD);
    assert_eq!(serde_json::from_str::<Error>(JSON).unwrap(), error);
    assert_eq!(postcard::from_bytes::<Error>(POSTCARD).unwrap(), error);
    assert_eq!(rt.get(&rt.put(&error)).unwrap(), error);
}

#[test]
fn an_error_is_one_pointer_that_can_go_anywhere() {
    fn size<T: Send + Sync + UnwindSafe + RefUnwindSafe>() -> usize {
        size_of::<T>()
    }
    assert_eq!(size::<Error>(), size_of::<usize>());
}

#[test]
fn a_failed_input_fails_its_dependants_with_its_kind() {
    let rt = local(2);
    let inputs = [double::remote(&rt, 1), explode::remote(&rt, 1)];
    let last = (0..1000).fold(total::remote(&rt, &inputs), |x, _| double::remote(&rt, x));
    let error = rt.get(&last).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Panicked);
    assert!(
        error
            .to_string()
            .starts_with("errors::double: input failed: errors::explode: pan")
    );
    assert_eq!(
        (rt.check(&last), rt.location(&last)),
        (Err(error.clone()), Err(error))
    );
    assert!(rt.ready(&last));
    assert_fails(
        rt.get(&double::remote(&rt, &last)),
        ErrorKind::Panicked,
        "input failed: ",
    );
}

#[test]
fn get_all_gives_the_first_error_in_order() {
    let rt = local(2);
    let (second, first) = (refuse::remote(&rt, "second"), refuse::remote(&rt, "first"));
    assert_fails(
        rt.get_all(&[double::remote(&rt, 1), first, second]),
        ErrorKind::Task,
        "first",
    );
    assert_eq!(rt.get_all::<u32>(&[]), Ok(vec![]));
}

#[test]
fn a_ref_means_nothing_to_another_runtime() {
    let (home, other) = (local(1), local(1));
    let four = double::remote(&home, 2);
    for result in [
        &four,
        &double::remote(&other, &four),
        &total::remote(&other, [&four]),
    ] {
        assert_fails(
            other.get(result),
            ErrorKind::Config,
            "belongs to another runtime",
        );
    }
    assert_eq!(home.get(&four), Ok(4));
}

#[test]
fn a_client_that_outlives_its_runtime_gets_errors() {
    let client = Client::clone(&local(1));
    assert_fails(
        client.get(&double::remote(&client, 1)),
        ErrorKind::HeadLost,
        "shut down",
    );
    assert_fails(client.stats(), ErrorKind::HeadLost, "shut down");
}

#[dista::task]
fn start_another() -> Result<()> {
    Runtime::start().map(drop)
}

#[test]
fn a_runtime_cannot_start_inside_a_task() {
    let cluster = Cluster::start();
    let _worker = cluster.worker();
    for rt in [local(1), cluster.driver()] {
        assert_fails(
            rt.get(&start_another::remote(&rt)),
            ErrorKind::Config,
            "inside a task",
        );
    }
}

#[dista::setup]
fn load_model() -> anyhow::Result<()> {
    match std::env::var("TEST_SETUP").as_deref() {
        Ok("fails") => Err(io::Error::other("no such model")).context("loading"),
        Ok("panics") => panic!("no such model"),
        _ => Ok(()),
    }
}

#[test]
fn a_failed_setup_function_fails_the_tasks_of_its_worker() {
    for (how, kind, text) in [
        (
            "fails",
            ErrorKind::Task,
            "load_model failed: loading: no such model",
        ),
        (
            "panics",
            ErrorKind::Panicked,
            concat!("load_model failed: panicked at ", file!()),
        ),
    ] {
        let cluster = Cluster::with(&[("TEST_SETUP", how)]);
        let (_worker, rt) = (cluster.worker(), cluster.driver());
        (0..2).for_each(|x| assert_fails(rt.get(&double::remote(&rt, x)), kind, text));
    }
}
