//! Misuse is a compile error in dista's words, at the user's own code, and without a cascade.
//!
//! After changing a message, run this with `TRYBUILD=overwrite` and read the difference.

use trybuild::TestCases;

#[test]
fn the_macros_refuse_what_cannot_work_and_say_what_does() {
    let cases = TestCases::new();
    cases.compile_fail("tests/misuse/signatures.rs");
    cases.compile_fail("tests/misuse/actors.rs");
    cases.compile_fail("tests/misuse/module.rs");
}

#[test]
fn a_wrong_type_is_explained_in_our_words() {
    TestCases::new().compile_fail("tests/misuse/types.rs");
}

#[test]
fn other_crates_cannot_implement_the_sealed_traits() {
    TestCases::new().compile_fail("tests/misuse/sealed.rs");
}
