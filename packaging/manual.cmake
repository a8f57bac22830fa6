# Writes the man page MANUAL from the help of the command TILEC, so that the two cannot differ.

function(ask variable)
  execute_process(COMMAND "${TILEC}" ${ARGN} OUTPUT_VARIABLE answer COMMAND_ERROR_IS_FATAL ANY)
  string(REPLACE "\\" "\\e" answer "${answer}")
  set(${variable} "${answer}" PARENT_SCOPE)
endfunction()

# The indented rows under a heading of the help, each on one line, with a tab between its columns.
function(section variable help heading)
  string(REGEX MATCH "\n${heading}:(\n  [^\n]*)+" rows "${help}")
  string(REPLACE "\n${heading}:" "" rows "${rows}")
  string(REPEAT "[^\n]" 24 first_column)
  string(REGEX REPLACE "\n  ([^ \n]${first_column})([^\n]*)" "\n  \\1\t\\2" split "${rows}")
  string(REGEX REPLACE "([^ ])\t([^\n]*)(\n   +)?" "\\1\\2\t" split "${split}") # a long first column
  string(REGEX REPLACE "\n  ([^ \t\n][^\t\n]*)\n   +" "\n  \\1\t" split "${split}") # one that just fills it
  string(REGEX REPLACE "\n   +" " " split "${split}")
  string(REGEX REPLACE " +\t" "\t" split "${split}")
  set(${variable} "${split}" PARENT_SCOPE)
endfunction()

function(tagged_paragraphs variable help heading)
  section(rows "${help}" "${heading}")
  string(REGEX REPLACE "\n  ([^\t\n]*)\t" "\n.TP\n\\\\fB\\1\\\\fR\n\\\\&" rows "${rows}")
  string(REPLACE "-" "\\-" rows "${rows}")
  string(STRIP "${rows}" rows)
  set(${variable} "${rows}" PARENT_SCOPE)
endfunction()

ask(version --version)
string(STRIP "${version}" version)

ask(help run --help)
tagged_paragraphs(values "${help}" "values")
tagged_paragraphs(kernel_options "${help}" "kernel options")

ask(help --help)
string(REGEX MATCHALL "\n  [a-z]+" names "${help}")
set(commands "")
foreach(name IN LISTS names)
  string(STRIP "${name}" name)
  ask(help ${name} --help)
  tagged_paragraphs(options "${help}" "options")
  string(REGEX MATCH "usage: ([^\n]*)\n\n(([^\n]+\n)+)" opening "${help}")
  string(APPEND commands ".SS ${CMAKE_MATCH_1}\n${CMAKE_MATCH_2}${options}\n")
endforeach()
string(STRIP "${commands}" commands)

configure_file("${CMAKE_CURRENT_LIST_DIR}/tilec.1.in" "${MANUAL}" @ONLY)
