//! Internal to tensorkiln, which exports it: `#[derive(Tree)]`.
//!
//! A struct is treated as an enum of one variant, so both methods are one `match` over `self`.

use proc_macro2::TokenStream;
use quote::{format_ident, quote};
use syn::ext::IdentExt;
use syn::{Data, DeriveInput, Error, Fields, Member, parse_macro_input, parse_quote};

/// Implements `Tree` for a struct or an enum whose fields all are trees.
#[proc_macro_derive(Tree)]
pub fn derive_tree(input: proc_macro::TokenStream) -> proc_macro::TokenStream {
    let input = parse_macro_input!(input as DeriveInput);
    expand(input).unwrap_or_else(Error::into_compile_error).into()
}

fn expand(mut input: DeriveInput) -> syn::Result<TokenStream> {
    let (flatten, unflatten): (Vec<_>, Vec<_>) = match &input.data {
        Data::Struct(data) => [arms(quote!(Self), None, &data.fields)].into_iter().unzip(),
        Data::Enum(data) => (data.variants.iter())
            .map(|variant| {
                let name = &variant.ident;
                arms(quote!(Self::#name), Some(name.unraw().to_string()), &variant.fields)
            })
            .unzip(),
        Data::Union(_) => return Err(Error::new_spanned(&input.ident, "a union cannot be a Tree")),
    };
    for parameter in input.generics.type_params_mut() {
        parameter.bounds.push(parse_quote!(::tensorkiln::Tree));
    }
    let (name, (generics, arguments, conditions)) = (&input.ident, input.generics.split_for_impl());
    Ok(quote! {
        #[automatically_derived]
        impl #generics ::tensorkiln::Tree for #name #arguments #conditions {
            #[inline]
            fn flatten<'__tree>(&'__tree self, __flattener: &mut ::tensorkiln::Flattener<'__tree>) {
                match *self { #(#flatten)* }
            }

            #[inline]
            fn unflatten(&self, __parser: &mut ::tensorkiln::Parser<'_>) -> ::tensorkiln::Result<Self> {
                match *self { #(#unflatten)* }
            }
        }
    })
}

/// The arms of `flatten` and of `unflatten` for one constructor.
fn arms(
    constructor: TokenStream,
    variant: Option<String>,
    fields: &Fields,
) -> (TokenStream, TokenStream) {
    let members: Vec<Member> = fields.members().collect();
    let bindings: Vec<_> = (0..members.len()).map(|at| format_ident!("__field_{at}")).collect();
    let name = |member: &Member| match member {
        Member::Named(name) => name.unraw().to_string(),
        Member::Unnamed(position) => position.index.to_string(),
    };
    let names: Vec<String> = members.iter().map(name).collect();
    let pattern = quote!(#constructor { #(#members: ref #bindings),* });
    let variant = variant.map(|name| quote!(__flattener.leaf(#name);));
    (
        quote!(#pattern => { #variant #(__flattener.field(#names, #bindings);)* }),
        quote!(#pattern => ::core::result::Result::Ok(#constructor {
            #(#members: __parser.field(#names, #bindings)?),*
        }),),
    )
}
