// The API's refusals are worded for programmers. These rules word them for a form.

const KINDS = {
  int: "a whole number",
  float: "a number",
  str: "text",
  bool: "true or false",
  object: "a JSON object",
  array: "a list",
};
const BOUNDS = { ">=": "at least", "<=": "at most", ">": "more than", "<": "less than" };

function expected(_all, kinds, bound) {
  const named = kinds.split(" | ").filter((kind) => kind !== "null");
  const words = bound
    .replace(/[<>]=?/, (sign) => BOUNDS[sign])
    .replace(/^ (?=at|more|less)/, " of ");
  return `it must be ${named.map((kind) => KINDS[kind] ?? kind).join(" or ")}${words}`;
}

const RULES = [
  [/^bad (body|query parameter): /, ""],
  [/^(.*) - at `\$\.?([^`]*)`(.*)$/s, "$2: $1$3"],
  [/Expected `([^`]+)`((?: of length)?(?: [<>]=? [-0-9.e+]+)?)(?:, got `[^`]+`)?/, expected],
  [/Invalid enum value (\S+)/, "$1 is not one of the choices"],
  [/Object missing required field `([^`]+)`/, "$1 is missing"],
  [/Object contains unknown field `([^`]+)`/, "$1 is not known"],
  [/; add \?force=true.*/, ""],
];

export const reworded = (reason) =>
  RULES.reduce((text, [pattern, replacement]) => text.replace(pattern, replacement), reason);
