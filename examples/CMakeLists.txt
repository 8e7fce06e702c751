foreach(name mlp block)
  add_executable(example-${name} ${name}.c)
  target_link_libraries(example-${name} PRIVATE ffnkit::ffnkit)
endforeach()
