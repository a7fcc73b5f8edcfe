// JSON that keeps 64-bit numbers, which JavaScript's own numbers would round.

export const isSupported = "rawJSON" in JSON;

/** A whole number beyond 2^53 becomes a BigInt. */
export const parse = (text) =>
  JSON.parse(text, (_key, value, { source }) =>
    typeof value === "number" && !Number.isSafeInteger(value) && /^-?[0-9]+$/.test(source)
      ? BigInt(source)
      : value,
  );

export const stringify = (whole, indent) =>
  JSON.stringify(
    whole,
    (_key, value) => (typeof value === "bigint" ? JSON.rawJSON(String(value)) : value),
    indent,
  );
