use std::io;

use super::cause::{MAX_CAUSE_BYTES, MAX_CAUSES};
use super::*;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(bound = "F: wire::Field")]
struct Message<F>(#[serde(with = "wire")] F);

fn across_wire<F: wire::Field>(field: F) -> F {
    let bytes = postcard::to_stdvec(&Message(field)).unwrap();
    postcard::from_bytes::<Message<F>>(&bytes).unwrap().0
}

fn texts(error: &Error) -> Vec<String> {
    sources(error).map(ToString::to_string).collect()
}

fn failed_read() -> Error {
    Error::io("cannot read", io::Error::other("no disk")).in_task("load")
}

#[test]
fn an_io_error_is_the_source() {
    let error = failed_read();
    assert_eq!(error.to_string(), "load: cannot read: no disk");
    assert!(error.source().unwrap().is::<io::Error>());
}

#[test]
fn a_dependant_has_its_input_as_source_and_shares_the_message() {
    let first = failed_read();
    let mut input = first.clone();
    for _ in 0..100_000 {
        let dependant = input.as_input_of("step");
        assert_eq!(dependant.source().unwrap().downcast_ref(), Some(&input));
        input = dependant;
    }
    assert!(Arc::ptr_eq(&input.0.message, &first.0.message));
    assert_eq!(
        texts(&input),
        [
            "step: input failed: load: cannot read: no disk",
            "load: cannot read: no disk",
            "no disk"
        ]
    );
}

#[test]
fn the_wire_keeps_the_texts_of_the_sources() {
    for error in [Error::cancelled(), failed_read().as_input_of("sum")] {
        let received = across_wire(error.clone());
        assert_eq!(received, error);
        assert_eq!(texts(&received), texts(&error));
    }
}

#[test]
fn the_wire_finds_errors_inside_a_field() {
    let field = vec![
        (1, None),
        (2, Some(Box::new(Ok(7)))),
        (3, Some(Box::new(Err(failed_read())))),
    ];
    let mut received = across_wire(field.clone());
    assert_eq!(received, field);
    let error = received.remove(2).1.unwrap().unwrap_err();
    assert_eq!(texts(&error), ["no disk"]);
}

#[test]
fn the_wire_bounds_the_number_and_the_size_of_causes() {
    let deep = (0..2 * MAX_CAUSES).fold(Error::cancelled(), |cause, _| Error::io("step", cause));
    assert_eq!(
        texts(&across_wire(deep.clone())),
        texts(&deep)[..MAX_CAUSES]
    );

    let large = Error::io("outer", Error::io("inner", "é".repeat(1 << 20)));
    let once = across_wire(large);
    let [cause] = &texts(&once)[..] else {
        panic!("the first cause takes all the room");
    };
    assert!(cause.len() <= MAX_CAUSE_BYTES && cause.ends_with("é…"));
    assert_eq!(texts(&across_wire(once.clone())), texts(&once));
}

#[test]
fn a_receiver_keeps_to_the_bounds_whatever_was_sent() {
    let bytes = postcard::to_stdvec(&(Error::cancelled(), vec![""; 100_000])).unwrap();
    let Message::<Error>(error) = postcard::from_bytes(&bytes).unwrap();
    assert_eq!(texts(&error).len(), MAX_CAUSES);
}
