# Turns the headers' plain comments into Doxygen's, less those that are for linters or are headings.
/^ *(\/\/|\/\*) (NOLINT|---- )/d
s| *(//\|/\*) NOLINT.*||
s|^( *)// |\1/// |
s|^( *)//$|\1///|
s|^( *)/\* |\1/** |
/^#/!s|([^ /] +)// |\1///< |
/^#/!s|([^ ] +)/\* |\1/**< |
1s|^(/\*\*\|///) |\1 \\file\n\1 |
1s|\n/\*\* |\n * |
